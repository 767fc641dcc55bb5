"""What one entry of `evaluation` asks, as tokens. It is stored, but is not an asset."""

import hashlib
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

from lm_assets.assets.data.training_set import FileNodes, document_fates
from lm_assets.data.dataset.index import Fate
from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.json_rows import JsonLine
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.sources import files_of, notices_of
from lm_assets.data.records.formats import formatted
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.engine.node import Kind, Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation import questions
from lm_assets.evaluation.rewards import Reward
from lm_assets.models.families.context import context_length
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Evaluation
from lm_assets.store.hashing import hash_value
from lm_assets.store.store import Store
from lm_assets.worker.job import QUESTIONS

_KEYS = ("metric", "limit", "prompt", "cue", "max_new_tokens", "choices")
_FROM_SHARDS = {"loss": questions.for_loss, "preference": questions.for_preference}

Asked = Iterator[tuple[str, Iterator[questions.Question]]]
"""Each file's name and questions."""


class QuestionMetrics(TypedDict):
    examples: int
    digest: str


class Questions(Kind[QuestionMetrics]):
    name = "questions"
    version = 3
    has_digest = True

    def notices(self, node: Node) -> list[str]:
        source = node.subject.source
        return notices_of(node.store.project, source, "evaluation") if source else []

    def check(self, node: Node, result_of: ResultOf) -> None:
        """Questions are built first, so a function that cannot be loaded is found before training."""
        if function := scoring_function(node.graph.resolved, node.subject):
            function.load()


def node(graph: Nodes, entry: Evaluation) -> Node:
    resolved, tokenizer = graph.resolved, graph.resolved.tokenizer
    context = context_length(resolved.config) or 1 << 20
    files = files_of(resolved.store.project, entry.source, "evaluation") if entry.source else []
    if entry.metric != "multiple_choice":
        files = [_with_format(resolved.store, file, resolved.recipe.data.format) for file in files]
    if entry.metric == "preference":
        files = [replace(file, rows="thumbs") for file in files]
    if entry.reads_prompts:
        files = [replace(file, rows="prompts") for file in files]
    # Metrics that ask the same share their questions, and so their answers.
    asked_as = "function" if entry.function else "f1" if entry.metric == "rouge_l" else entry.metric
    settings = settings_of("evaluation", replace(entry, metric=asked_as), _KEYS) | tokenizer.settings
    settings["length"] = resolved.max_length if entry.metric in _FROM_SHARDS else context
    inputs: dict[str, Any] = tokenizer.inputs | tokenizer.code
    if entry.metric == "math":
        settings["references"] = "as written"
    snapshots, entries = [], []
    if entry.source and entry.metric == "multiple_choice":
        snapshots = [Snapshot.take(resolved.store, file) for file in files]
        inputs["files"] = [[s.digest, file_kind(s.file.path), hash_value(s.format_code)] for s in snapshots]
        settings |= settings_of("source", entry.source, ("columns", "format", "encoding", "sheet"))
    else:
        entries = [FileNodes.of(graph, file, hidden=True) for file in files]
        inputs["data"] = [source.shard for source in entries] or [graph.node("training_set")]

    def held_out(work: Work) -> Iterator[tuple[FileNodes, Any]]:
        for source, fates in document_fates(graph, work.result(graph.node("training_set"))):
            yield source, fates == Fate.VALIDATION

    def each_file(work: Work) -> Asked:
        loaded = tokenizer.load() if snapshots else None
        for snapshot in snapshots:
            with snapshot.opened(work.folder) as file:
                rows = [*questions.for_choices(file, snapshot.format_code, entry, loaded, context)]
                yield file.name, iter(rows)
        for source, chosen in [(source, None) for source in entries] if files else held_out(work):
            shard, name = work.result(source.shard).path, source.file.name
            if entry.metric in _FROM_SHARDS:
                yield name, _FROM_SHARDS[entry.metric](shard, chosen, resolved.max_length)
                continue
            hashes = None if chosen is None else set(read_columns(shard, ["hash"])[0][chosen].tolist())
            records = work.result(source.corpus).path
            encoder = pickle.loads(tokenizer.pickled(resolved.recipe.data))
            asked = questions.for_generation(name, records, hashes, entry, encoder, context)
            if entry.function:
                asked = _with_fields([*islice(asked, entry.limit)], source.file, resolved.store, work.folder)
            yield name, asked

    def build(work: Work) -> QuestionMetrics:
        asked, count = ({"source": name} | question for name, rows in each_file(work) for question in rows), 0
        with (work.folder / QUESTIONS).open("w") as out:
            for question in islice(asked, entry.limit):
                out.write(json.dumps(question) + "\n")
                count += 1
        if not count:
            raise UserError(
                f"evaluation: `{entry.label}` has no row to score; check its source or the split."
            )
        return {"examples": count, "digest": _digest(work.folder, asked_as)}

    return Questions().hidden_node(graph, build, inputs, settings, subject=entry)


def scoring_function(resolved: ResolvedRecipe, entry: Evaluation) -> Reward | None:
    return Reward.named(resolved.store.project, entry.metric, "evaluation.metric") if entry.function else None


def _with_fields(
    asked: list[questions.Question], source: SourceFile, store: Store, scratch: Path
) -> Iterator[questions.Question]:
    """A record that was read for training has lost the row's other fields, so its file is read again."""
    if not (rows := {question["row"] for question in asked if "fields" not in question}):
        return iter(asked)
    with (snapshot := Snapshot.take(store, source)).opened(scratch) as file:
        fields = questions.fields_by_row(file, snapshot.format_code, rows)
    return (question | {"fields": fields[question["row"]]} for question in asked)


def _with_format(store: Store, file: SourceFile, name: str | None) -> SourceFile:
    """`data.format` applies as it does in training, unless the file lacks the fields that it reads."""
    if not name or file.source.format or file.source.columns:
        return file
    snapshot = Snapshot.take(store, replace(file, source=replace(file.source, format=name)))
    # The answer is noted, since the file may have to be downloaded for it.
    key = f"formats/{hash_value([snapshot.digest, name, snapshot.format_code, file.source.sheet])}"
    if not (note := store.note(key)):
        store.set_note(key, note := {"fits": _first_row_fits(snapshot, name)})
    return snapshot.file if note["fits"] else file


def _first_row_fits(snapshot: Snapshot, name: str) -> bool:
    with TemporaryDirectory() as scratch, snapshot.opened(Path(scratch)) as file, suppress(BadRow, BadFile):
        for _, written in islice(read_rows(file.path, file.source, lambda _: None), 1):
            row = written.parse() if isinstance(written, JsonLine) else written
            formatted(name, snapshot.format_code, row)
        return True
    return False


def _digest(folder: Path, metric: str) -> str:
    """The hash of the questions, without the names of their files."""
    digest = hashlib.sha256(metric.encode())
    with (folder / QUESTIONS).open() as lines:
        for line in lines:
            digest.update(json.dumps(json.loads(line) | {"source": None}, sort_keys=True).encode())
    return digest.hexdigest()[:32]
