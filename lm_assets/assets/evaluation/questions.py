"""What one entry of `evaluation` asks, as tokens. It is stored, but is not an asset."""

import hashlib
import json
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NotRequired, TypedDict

from lm_assets.agents.tools.environment import Environment
from lm_assets.assets.data.training_set import FileNodes, document_fates
from lm_assets.assets.evaluation.source_fields import with_columns, with_format
from lm_assets.data.dataset.index import Fate
from lm_assets.data.images.collecting import ImageCollector, pack_images
from lm_assets.data.images.packs import PICTURES, Packs, write_pack
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.sources import files_of, notices_of
from lm_assets.data.rejections import Rejections
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.engine.node import Kind, Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation import questions
from lm_assets.evaluation.image_choices import ImageChoices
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
    images: NotRequired[int]
    feature_tokens: NotRequired[int]
    """The number of different images, which the result holds, and of their placeholders."""


class Questions(Kind[QuestionMetrics]):
    name = "questions"
    version = 4
    has_digest = True

    def notices(self, node: Node) -> list[str]:
        source = node.subject.source
        return notices_of(node.store.project, source, "evaluation") if source else []

    def check(self, node: Node, result_of: ResultOf) -> None:
        """Questions are built first, so code that cannot be loaded is found before training."""
        if function := scoring_function(node.graph.resolved, node.subject):
            function.load()
        if node.subject.environment and (agent := node.graph.resolved.agent_of(node.subject, "evaluation")):
            with Environment(replace(agent, servers=[])) as environment:  # Those may run only on a worker.
                environment.require_reward()


def node(graph: Nodes, entry: Evaluation) -> Node:
    resolved, tokenizer = graph.resolved, graph.resolved.tokenizer
    context = context_length(resolved.config) or 1 << 20
    files = files_of(resolved.store.project, entry.source, "evaluation") if entry.source else []
    data = resolved.recipe.data
    if entry.metric != "multiple_choice":
        files = [with_format(resolved.store, file, data.format) for file in files]
    files = [with_columns(resolved.store, file, entry, data) for file in files]
    if entry.metric == "preference":
        files = [replace(file, rows="thumbs") for file in files]
    if entry.reads_prompts:
        has_tasks = entry.metric == "environment" and (
            entry.environment or resolved.recipe.objective.environment
        )
        files = [replace(file, rows="tasks" if has_tasks else "prompts") for file in files]
    # Metrics that ask the same share their questions, and so their answers.
    asked_as = "function" if entry.function else "f1" if entry.metric == "rouge_l" else entry.metric
    settings = settings_of("evaluation", replace(entry, metric=asked_as), _KEYS) | tokenizer.settings
    settings["length"] = resolved.max_length if entry.metric in _FROM_SHARDS else context
    if entry.metric in _FROM_SHARDS and not resolved.lengths.cuts:
        settings["context"] = context
    inputs: dict[str, Any] = tokenizer.inputs | tokenizer.code
    snapshots, entries, found = [], [], []
    if entry.source and entry.metric == "multiple_choice":
        snapshots = [Snapshot.take(resolved.store, file) for file in files]
        inputs["files"] = [[s.digest, file_kind(s.file.path), hash_value(s.format_code)] for s in snapshots]
        settings |= settings_of("source", entry.source, ("columns", "format", "encoding", "sheet"))
        settings["columns"] = [file.source.columns and file.source.columns.roles for file in files]
        found = [resolved.images_in(file, in_full=True) for file in files]
        if has_images := any(found):
            inputs["images"] = [images and [images.digest, images.reader.hosts] for images in found]
    else:
        entries = [FileNodes.of(graph, file, hidden=True) for file in files]
        inputs["data"] = [source.shard for source in entries] or [graph.node("training_set")]
        has_images = any(map(_has_images, entries)) if entries else resolved.has_images
    if has_images:
        inputs["processor"] = resolved.image_key
    if obeys_output := bool(entry.generates and entry.metric != "environment" and resolved.output_key):
        inputs["output"] = graph.node("training_set")

    def held_out(work: Work) -> Iterator[tuple[FileNodes, Any]]:
        for source, fates in document_fates(graph, work.result(graph.node("training_set"))):
            yield source, fates == Fate.VALIDATION

    def encoder(with_images: bool) -> Any:
        return pickle.loads(tokenizer.pickled(data, resolved.image_setup if with_images else None))

    def each_file(work: Work, scratch: Path, corpora: list[Path]) -> Asked:
        """It adds to `corpora` the folders that hold the files' images."""
        loaded = tokenizer.load() if snapshots else None
        if output := OutputSpec.read(work.result(inputs["output"]).path) if obeys_output else None:
            output.write(work.folder)
        for snapshot, images in zip(snapshots, found, strict=True):
            seeing = ImageChoices(encoder(True), ImageCollector(images.reader, scratch)) if images else None
            with snapshot.opened(work.folder) as file:
                rows = [*questions.for_choices(file, snapshot.format_code, entry, loaded, context, seeing)]
                if images:
                    images.check_unchanged(file.name)
                yield file.name, iter(rows)
        corpora += [scratch] if pack_images(scratch) else []
        for source, chosen in [(source, None) for source in entries] if files else held_out(work):
            shard, name = work.result(source.shard).path, source.file.name
            corpora += [work.result(source.read).path] if _has_images(source) else []
            if entry.metric in _FROM_SHARDS:
                yield name, _FROM_SHARDS[entry.metric](name, shard, chosen, resolved.lengths)
                continue
            hashes = None if chosen is None else set(read_columns(shard, ["hash"])[0][chosen].tolist())
            records = work.result(source.corpus).path
            prompter = questions.Prompter(entry, encoder(_has_images(source)), context, output)
            rejections = Rejections(work.folder, name, data.allow_bad_rows)
            yield name, prompter.questions(records, hashes, rejections)
            if rejections.count:
                work.log(f"{name}: {rejections.count:,} bad rows are not scored; {_first(rejections)}.")

    def write(work: Work, scratch: Path) -> QuestionMetrics:
        corpora, tokens = list[Path](), dict[str, int]()
        by_file = each_file(work, scratch, corpora)
        every = ({"source": name} | question for name, rows in by_file for question in rows)
        asked, count = questions.sampled(every, entry.limit), 0
        if entry.function:
            asked = _with_fields(list(asked), files or resolved.sources, resolved.store, work.folder)
        with (work.folder / QUESTIONS).open("w") as out:
            for question in asked:
                out.write(json.dumps(question) + "\n")
                tokens |= {image.image: image.tokens for image in questions.media_of(question)}
                count += 1
        if not count:
            raise UserError(
                f"evaluation: `{entry.label}` has no row to score; check its source or the split."
            )
        metrics: QuestionMetrics = {"examples": count, "digest": _digest(work.folder, asked_as)}
        if has_images:  # Only those that are asked about are encoded, or sent to another machine.
            write_pack(work.folder / PICTURES, sorted(tokens), Packs(corpora).__getitem__)
            metrics |= {"images": len(tokens), "feature_tokens": sum(tokens.values())}
        return metrics

    def build(work: Work) -> QuestionMetrics:
        with TemporaryDirectory(dir=work.folder) as scratch:
            return write(work, Path(scratch))

    return Questions().hidden_node(graph, build, inputs, settings, subject=entry)


def scoring_function(resolved: ResolvedRecipe, entry: Evaluation) -> Reward | None:
    return Reward.named(resolved.store.project, entry.metric, "evaluation.metric") if entry.function else None


def _has_images(source: FileNodes) -> bool:
    return "processor" in source.shard.inputs


def _first(rejections: Rejections) -> str:
    return f"the first is row {rejections.first[0]['row']}: {rejections.first[0]['reason']}"


def _with_fields(
    asked: list[questions.Question], files: list[SourceFile], store: Store, scratch: Path
) -> Iterator[questions.Question]:
    """A record that was read for training has lost the row's other fields, so its file is read again."""
    for source in files:
        if lacking := [one for one in asked if one["source"] == source.name and "fields" not in one]:
            with (snapshot := Snapshot.take(store, source)).opened(scratch) as file:
                fields = questions.fields_by_row(file, snapshot.format_code, {one["row"] for one in lacking})
            for question in lacking:
                question["fields"] = fields[question["row"]]
    return iter(asked)


def _digest(folder: Path, metric: str) -> str:
    """The hash of the questions, without the names of their files."""
    digest = hashlib.sha256(metric.encode())
    if output := OutputSpec.read(folder):
        digest.update(output.identity.encode())
    with (folder / QUESTIONS).open() as lines:
        for line in lines:
            digest.update(json.dumps(json.loads(line) | {"source": None}, sort_keys=True).encode())
    return digest.hexdigest()[:32]
