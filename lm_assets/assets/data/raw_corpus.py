"""raw_corpus: one source file as clean records."""

import json
import shutil
from collections import Counter
from dataclasses import astuple, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_assets.backends.backend import FileWork
from lm_assets.data.corpus import CorpusMetrics, RowRules, read_records, write_corpus
from lm_assets.data.limits import BadRow
from lm_assets.data.output.rows import OutputRules, trained_replies
from lm_assets.data.output.spec import MAX_LABELS, label_key
from lm_assets.data.readers.documents import reader_libraries
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.inline_thoughts import thought_and_answer
from lm_assets.data.records.prompts import prompt_and_reference
from lm_assets.data.records.record import Record
from lm_assets.data.redaction import credentials, personal_data
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import FileStage, Node, Nodes
from lm_assets.engine.resolve.images import FileImages
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.evaluation.references import reference_of
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Columns, Recipe
from lm_assets.recipe.schema.objective import PROMPTED
from lm_assets.store.hashing import hash_value

IMAGE_NAMES = "image_names.json"
"""The hash of each image on this machine that the file's rows name."""


class RawCorpus(AssetKind[CorpusMetrics]):
    name = "raw_corpus"
    description = "One source file as clean records, with its rejected rows."
    version = 4
    partitioned = True
    counted = ("rows_kept", "images", "rows_rejected", "rows_left_out", "rows_redacted")

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        return []

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        kept = {"credentials": "kept"} if recipe.data.credentials == "keep" else {}
        masked = {"data.redact": sorted(set(recipe.data.redact))} if recipe.data.redact else {}
        return settings_of("data", recipe.data, ("allow_bad_rows",)) | kept | masked

    def file_node(self, graph: Nodes, file: SourceFile, hidden: bool) -> Node:
        source, snapshot = file.source, Snapshot.take(graph.resolved.store, file)
        code = snapshot.format_code
        inputs: dict[str, Any] = {"file": snapshot.digest}
        settings: dict[str, Any] = {"type": list(file_kind(file.path))}
        settings |= settings_of("source", source, ("records", "encoding", "sheet"))
        if file.rows != "answers":
            settings["rows"] = file.rows
        if source.columns:
            named = settings_of("", source.columns, Columns.keys())
            settings["source.columns"] = {key.removeprefix("."): value for key, value in named.items()}
        if source.format:
            settings["source.format"] = source.format.rpartition(":")[2] if code else source.format.lower()
        if code:
            inputs["format"] = hash_value(code)
        recipe, data = graph.resolved.recipe, graph.resolved.recipe.data
        scanner = _versions(credentials.LIBRARY) if data.credentials == "redact" else {}
        scanner = scanner | (_versions(*personal_data.LIBRARIES) if data.redact else {})
        if libraries := reader_libraries(file.path, file.name) | scanner:
            inputs["libraries"] = libraries
        if rewards := [] if hidden else _rewards_with_references(recipe, file):
            settings["references_for"] = rewards
        if not file.split:  # It is only compared with the rows that are trained on.
            settings["unused_labels"] = "allowed"
        check = partial(_check_reference, rewards) if rewards else None
        output = graph.resolved.output_rules
        if output != OutputRules():
            # A reference is not learned, and a teacher's answer takes the place of the row's own.
            output = replace(output, lenient=hidden or not file.split or bool(source.answered_by))
            inputs["output"] = hash_value(list(astuple(output)))
        if images := graph.resolved.images_in(file, in_full=hidden):
            inputs["images"] = images.digest
            settings |= settings_of("images", recipe.images, ("fetch_from",)) if recipe.images else {}
        reader, refusal = images.reader if images else None, _no_images(graph.resolved)
        rules = RowRules(Redactor.of(data), check, bool(file.split), output, reader, refusal)
        limit = data.limit if file.split == "train" and not hidden else None
        settings |= {"data.limit": limit} if limit else {}
        build = partial(_read, snapshot, images, data.allow_bad_rows, limit, rules)
        stage = FileStage(
            lambda: build, snapshot.stamp[0] + (images.size if images else 0), portable=file.portable
        )
        return self.new_node(graph, stage, inputs, settings, partition=file.partition, hidden=hidden)


@cache
def _versions(*libraries: str) -> dict[str, str]:
    return {library: version(library) for library in libraries}


def _no_images(resolved: ResolvedRecipe) -> str:
    if not resolved.why_blind:
        return "has an image, though its source does not start with any; add `images: {}` to the recipe"
    return (
        f"has an image, and the model cannot see ({resolved.why_blind}); name a vision-language model, or "
        "leave the image's field out with `columns: {ignore: [FIELD]}`"
    )


def _rewards_with_references(recipe: Recipe, file: SourceFile) -> list[str]:
    """The built-in rewards that will compare an answer with the reference of each of a file's rows."""
    named = [file.source.answers.reward] if file.source.answered_by else recipe.objective.rewards
    return sorted(name for name in named if name and name in RULES) if file.rows in PROMPTED else []


def _check_reference(rewards: list[str], record: Record) -> None:
    reference = reference_of(prompt_and_reference(record)[1], json.loads(record.fields or "{}"))
    for name in rewards:
        try:
            RULES[name].expected(reference)
        except BadRow as fault:
            raise BadRow(f"{fault.cause} for the reward `{name}` to compare with", fault.fix) from None


def _read(
    snapshot: Snapshot,
    images: FileImages | None,
    allow_bad_rows: float,
    limit: int | None,
    rules: RowRules,
    work: FileWork,
) -> CorpusMetrics:
    def write(rules: RowRules) -> CorpusMetrics:
        with snapshot.opened(work.folder) as file:
            return write_corpus(
                file, snapshot.format_code, allow_bad_rows, work.folder, work.log, work.spread, limit, rules
            )

    metrics = write(rules)
    if rules.output.labels is True and (labels := _usual_spellings(work.folder, rules.output)):
        work.log(
            f"{snapshot.file.name}: labels that differ only in case or spaces get the commonest spelling."
        )
        shutil.rmtree(work.folder)
        work.folder.mkdir()
        metrics = write(replace(rules, output=replace(rules.output, labels=labels)))
    if images:
        images.check_unchanged(snapshot.file.name)
        (work.folder / IMAGE_NAMES).write_text(json.dumps(images.hashes))
    return metrics


def _usual_spellings(corpus: Path, rules: OutputRules) -> tuple[str, ...]:
    """Each label in its commonest spelling, or nothing if no label has two."""
    replies = (
        reply for *_, record in read_records(corpus) for reply in trained_replies(record, rules.last_turn)
    )
    counts = Counter[str]()
    for reply in (reply for reply in replies if not reply.get("tool_calls")):
        counts[thought_and_answer(reply)[1].strip()] += 1
        if len(counts) > MAX_LABELS:  # The training set refuses it.
            return ()
    usual = {label_key(label): label for label, _ in reversed(counts.most_common())}
    return tuple(usual.values()) if len(usual) < len(counts) else ()
