"""raw_corpus: one source file as clean records."""

from functools import cache, partial
from importlib.metadata import version
from typing import Any

from lm_assets.backends.backend import FileWork
from lm_assets.data.corpus import CorpusMetrics, RowRules, write_corpus
from lm_assets.data.limits import BadRow
from lm_assets.data.readers.documents import reader_libraries
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.prompts import prompt_and_reference
from lm_assets.data.records.record import Record
from lm_assets.data.redaction import credentials
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.data.tokenizing.thoughts import thought_and_answer
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import FileStage, Node, Nodes
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Columns, Recipe
from lm_assets.store.hashing import hash_value


class RawCorpus(AssetKind[CorpusMetrics]):
    name = "raw_corpus"
    description = "One source file as clean records, with its rejected rows."
    version = 3
    partitioned = True
    counted = ("rows_kept", "rows_rejected", "rows_left_out", "rows_redacted")

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        return []

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        kept = {"credentials": "kept"} if recipe.data.credentials == "keep" else {}
        return settings_of("data", recipe.data, ("allow_bad_rows",)) | kept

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
        scanner = _scanner_version() if data.credentials == "redact" else {}
        if libraries := reader_libraries(file.path, file.name) | scanner:
            inputs["libraries"] = libraries
        if rewards := [] if hidden else _rewards_with_references(recipe, file):
            settings["references_for"] = rewards
        if not file.split:  # It is only compared with the rows that are trained on.
            settings["unused_labels"] = "allowed"
        check = partial(_check_reference, rewards) if rewards else None
        rules = RowRules(Redactor.of(data.credentials), check, bool(file.split))
        limit = data.limit if file.split == "train" and not hidden else None
        settings |= {"data.limit": limit} if limit else {}
        build = partial(_read, snapshot, data.allow_bad_rows, limit, rules)
        stage = FileStage(lambda: build, snapshot.stamp[0], portable=file.portable)
        return self.new_node(graph, stage, inputs, settings, partition=file.partition, hidden=hidden)


@cache
def _scanner_version() -> dict[str, str]:
    return {credentials.LIBRARY: version(credentials.LIBRARY)}


def _rewards_with_references(recipe: Recipe, file: SourceFile) -> list[str]:
    """The built-in rewards that will compare an answer with the reference of each of a file's rows."""
    named = [file.source.answers.reward] if file.source.answered_by else recipe.objective.rewards
    return sorted(name for name in named if name and name in RULES) if file.rows == "prompts" else []


def _check_reference(rewards: list[str], record: Record) -> None:
    reference = thought_and_answer({"role": "assistant", "content": prompt_and_reference(record)[1] or ""})[1]
    for name in rewards:
        if not reference.strip():
            raise BadRow(
                f"has no answer for the reward `{name}` to compare with",
                "add one, or name its field, as in `columns: {prompt: question, completion: answer}`",
            )
        if RULES[name].reference(reference) is None:
            raise BadRow(
                f"its answer lacks {RULES[name].needs}, which the reward `{name}` compares with",
                "add one, or use `exact_match`",
            )


def _read(
    snapshot: Snapshot, allow_bad_rows: float, limit: int | None, rules: RowRules, work: FileWork
) -> CorpusMetrics:
    with snapshot.opened(work.folder) as file:
        return write_corpus(
            file, snapshot.format_code, allow_bad_rows, work.folder, work.log, work.spread, limit, rules
        )
