"""training_set: which shards, with what weights, and an index over them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, NotRequired

import numpy as np

from lm_assets.assets.data.evaluation_rows import Overlap, find_overlap
from lm_assets.assets.data.example_table import example_table, remote_shards
from lm_assets.assets.data.image_features import training_images
from lm_assets.assets.data.output_files import IndexedFile, write_output_files
from lm_assets.assets.data.packed_shards import records_node
from lm_assets.assets.data.sensitive_rows import SensitiveRowMetrics, count_sensitive_rows
from lm_assets.data.dataset.indexing import IndexMetrics, write_index
from lm_assets.data.dataset.remote_examples import RemoteShards
from lm_assets.data.dataset.selection import Member
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.sources import source_notices
from lm_assets.data.redaction.row_lists import PERSONAL, REDACTED, listed_rows
from lm_assets.data.tokenizing.completeness import KINDS
from lm_assets.engine.deferred import DeferredNode, resolved_if_known
from lm_assets.engine.kind import AssetKind, CheckResult, Shown
from lm_assets.engine.node import Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.progress import Log, Notice
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.loader import load_settings
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store
from lm_assets.worker import job

_KEYS = (
    *("overlong", "packing", "min_window", "attention"),
    *("deduplicate", "min_tokens", "max_tokens", "split_by", "leave_out"),
)
_TRUNCATED_SHARE = 0.05
_NOT_COMPARED = (
    "An evaluation's rows may be among those trained on, until it can be read and compared with them."
)
_NO_SAMPLE = "which are no sample of the rest. A source's `weight` takes a share of all its rows."
_CHECKS: dict[str, str | None] = {
    "rejected_share": "No row was rejected. `lm-assets inspect RECIPE --removed` lists any that were.",
    "truncated_share": f"At most {_TRUNCATED_SHARE:.0%} of rows were cut or dropped at `data.max_length`.",
    "duplicates": "No training row repeats another. `data.deduplicate` removes them.",
    "validation_overlap": "No validation row is also a training row. `data.deduplicate` removes such rows.",
    "no_target": "Every row has a token to train on within `data.max_length`.",
    "special_tokens": "No row's text became a special token. `data.special_tokens: text` keeps it as text.",
    "personal_data": "No row holds an e-mail address, or a phone, card or account number. "
    "`lm-assets inspect RECIPE` lists any that do, and `data.redact` masks them.",
}


class TrainingSetMetrics(IndexMetrics, SensitiveRowMetrics):
    files: int
    rows_read: int
    rows_rejected: int
    rows_left_out: int
    files_stopped_at_limit: int
    """The files of which `data.limit` let only the first rows be read."""
    unused_fields: list[str]
    rows_spelling_special_tokens: int
    rows_kept_as_text: int
    rows_dropping: dict[str, int]
    sample: list[tuple[str, bool]]
    fallbacks: NotRequired[dict[str, str]]
    images: NotRequired[int]
    feature_tokens: NotRequired[int]
    image_tokens: NotRequired[int]
    largest_image: NotRequired[int]
    """These four are as in a shard, over the files that are trained or validated on."""
    output: NotRequired[str]
    """Identifies the recipe's `output`, whose files it holds."""


@dataclass(frozen=True)
class FileNodes:
    file: SourceFile
    read: Node
    corpus: Node
    """The records that are tokenized: those that were read, or those with a teacher's answers."""
    shard: Node

    @classmethod
    def of(cls, graph: Nodes, file: SourceFile, hidden: bool = False) -> "FileNodes":
        read, shard = (graph.file_node(asset, file, hidden) for asset in ("raw_corpus", "packed_shards"))
        return cls(file, read, records_node(graph, file, hidden), shard)

    def redactions(self, result_of: ResultOf) -> list[dict[str, Any]]:
        """The rows in which something was replaced, in the file or in a teacher's answer."""
        kinds: dict[int, set[str]] = {}
        for node in dict.fromkeys((self.read, self.corpus)):
            if node is self.corpus or result_of(node).metrics["rows_redacted"]:
                for entry in listed_rows(result_of(node).path / REDACTED):
                    kinds.setdefault(entry["row"], set()).update(entry["kinds"])
        return [{"source": self.file.name, "row": row, "kinds": sorted(kinds[row])} for row in sorted(kinds)]

    def personal_data(self, result_of: ResultOf) -> Iterator[dict[str, Any]]:
        """The rows that still hold some, in the file or in a teacher's answer."""
        taught = self.file.source.answered_by
        records = result_of(self.corpus if taught else self.read)
        if taught or records.metrics["rows_with_personal_data"]:
            yield from ({"source": self.file.name} | entry for entry in listed_rows(records.path / PERSONAL))

    @property
    def use(self) -> list[Any]:
        return [self.file.split or "unused", self.file.source.weight, self.file.excludes]


class TrainingSet(AssetKind[TrainingSetMetrics]):
    name = "training_set"
    description = "Which records are trained on and which are held out, as an index over the shards."
    version = 4
    has_digest = True
    counted = (
        "train_rows",
        "validation_rows",
        "rows_rejected",
        "rows_left_out",
        "rows_redacted",
        "rows_truncated",
        "tokens",
        "images",
    )

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        return ["packed_shards"]

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        data = recipe.data
        held_out = {} if isinstance(data.validation, tuple) else {"data.validation": data.validation or 0}
        return settings_of("data", data, _KEYS) | held_out | {"data.order": "tokens"}

    def node(self, graph: Nodes) -> Node:
        resolved, entries = graph.resolved, _listed(graph)
        in_source_order = [FileNodes.of(graph, file) for file in resolved.sources]
        inputs: dict[str, Any] = {"packed_shards": [[entry.shard, *entry.use] for entry in entries]}
        inputs |= {"output": resolved.output_key} if resolved.output_key else {}
        settings = self.settings(resolved.recipe) | _length_settings(resolved)
        recorded: dict[str, Any] = {
            "waits_for": [entry.shard for entry in in_source_order],
            "files": {entry.file.name: entry.read.inputs["file"] for entry in in_source_order},
            "subject": [[entry.file.name, entry.read.inputs["file"]] for entry in entries],
        }

        def resolve(result_of: ResultOf, log: Log) -> Node:
            overlap = _overlap(graph, result_of)
            shared = {"evaluation_overlap": hash_value(overlap.rows)} if overlap.rows else {}
            build = partial(_build, resolved, entries, overlap)
            return Node(self, graph, settings, inputs | shared, build, **recorded)

        return resolved_if_known(DeferredNode(self, graph, settings, inputs, resolver=resolve, **recorded))

    def notices(self, node: Node) -> list[str]:
        resolved = node.graph.resolved
        is_idle = resolved.recipe.images and not resolved.has_images
        return source_notices(resolved.source_entries) + [
            "`images` is unused, since no image is trained on."
        ] * bool(is_idle)

    def check(self, node: Node, result_of: ResultOf) -> None:
        """Names the evaluations' files that it could not be compared with. Training goes on without them."""
        faults = [*node.graph.resolved.evaluation_files.faults, *_overlap(node.graph, result_of).faults]
        node.store.notices += [f"{_NOT_COMPARED} {fault}" for fault in faults]

    def used(self, node: Node, result_of: ResultOf, log: Log) -> None:
        _table(node.graph, result_of, log)
        if files := result_of(node).metrics.get("files_stopped_at_limit"):
            limit, counted = node.graph.resolved.recipe.data.limit, f"{files:,} file{'s' * (files > 1)}"
            log(Notice(f"data.limit: only the first {limit:,} rows of {counted} were read, {_NO_SAMPLE}"))

    def checks(self, recipe: Recipe) -> dict[str, str | None]:
        return _CHECKS

    def check_results(self, recipe: Recipe, metrics: TrainingSetMetrics) -> Iterator[CheckResult]:
        removed, spelled = metrics["rows_removed"], metrics.get("rows_spelling_special_tokens", 0)
        counts = {
            "rejected_share": metrics["rows_rejected"],
            "truncated_share": metrics["rows_truncated"] + removed["overlong"],
            "duplicates": metrics["duplicates_kept"],
            "validation_overlap": metrics["validation_overlap"],
            "no_target": removed["no_target"],
            "special_tokens": spelled - metrics.get("rows_kept_as_text", 0),
            "personal_data": metrics.get("rows_with_personal_data", 0),
        }
        for name, count in counts.items():
            share = count / metrics["rows_read"]
            allowed = _TRUNCATED_SHARE if name == "truncated_share" else 0
            by_kind = metrics.get("personal_data", {}) if name == "personal_data" else {}
            yield CheckResult(name, share <= allowed, figures={"rows": count, "share": share, **by_kind})

    def counts(self, metrics: TrainingSetMetrics) -> list[str]:
        removed = [f"{count:,} removed ({why})" for why, count in metrics["rows_removed"].items() if count]
        lost = (
            [f"{share:.1%} of targets lost to `data.max_length`"]
            if (share := metrics["targets_lost_share"])
            else []
        )
        return super().counts(metrics) + lost + removed

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        metrics: TrainingSetMetrics = result.metrics
        return {
            **({"sample": Shown("tokens", metrics["sample"])} if metrics["sample"] else {}),
            **{f"removed_{why}": count for why, count in metrics["rows_removed"].items() if count},
            "tokens_per_source": Shown("json", tokens_per_source(graph, result)),
            "token_lengths": Shown("histogram", (metrics["length_histogram"], metrics["max_length"])),
        }


def _length_settings(resolved: ResolvedRecipe) -> dict[str, Any]:
    lengths = resolved.lengths
    uncut = {} if lengths.cuts else {"context": lengths.conversation}
    room = {"answer_room": lengths.answer_room} if lengths.answer_room else {}
    return {"data.max_length": lengths.block} | uncut | room


def _overlap(graph: Nodes, result_of: ResultOf) -> Overlap:
    if not (resolved := graph.resolved).evaluation_files.files:
        return Overlap()
    shards = [graph.file_node("packed_shards", file) for file in resolved.sources if file.split == "train"]
    return find_overlap(resolved, shards, result_of)


def _listed(graph: Nodes) -> list[FileNodes]:
    """The source files, in an order that follows their content, so that a rename changes nothing."""
    entries = [FileNodes.of(graph, file) for file in graph.resolved.sources]
    # A shard's fingerprint is pending while its teacher is a recipe whose data is not built.
    stage = attrgetter("read" if graph.resolved.recipe.data.taught else "shard")
    return sorted(entries, key=lambda entry: [stage(entry).fingerprint, *entry.use])


def _build(
    resolved: ResolvedRecipe, entries: list[FileNodes], overlap: Overlap, work: Work
) -> TrainingSetMetrics:
    data, results = resolved.recipe.data, [(work.result(e.corpus), work.result(e.shard)) for e in entries]
    parts = [
        Member(
            e.file.name,
            corpus.path,
            shard.path,
            e.file.split,
            e.file.source.weight,
            e.file.excludes,
            corpus.metrics["rows_rejected"] + shard.metrics["rows_rejected"],
            corpus.metrics["rows_left_out"],
        )
        for e, (corpus, shard) in zip(entries, results, strict=True)
    ]
    left_out = sum(corpus.metrics["rows_left_out"] for corpus, _ in results)
    metrics = write_index(parts, data, resolved.lengths, work.folder, work.log, overlap.rows)
    read = [entry for entry in entries if entry.file.split]
    redacted = (row for entry in read for row in entry.redactions(work.result))
    personal = (row for entry in read for row in entry.personal_data(work.result))
    sensitive = count_sensitive_rows(redacted, personal, work.log)
    if unused := sorted({name for corpus, _ in results for name in corpus.metrics["unused_fields"]}):
        work.log(f"Fields that are not used: {', '.join(unused)}.")
    if data.validation and not metrics["validation_examples"]:
        work.log("No row fell into the validation split; set `data.validation` to a row count to get one.")
    fallbacks, too_long = {}, sum(map(metrics["rows_removed"].pop, ("beyond_context", "splits_image")))
    if slow := sum(shard.metrics["documents"] - shard.metrics["fast_documents"] for _, shard in results):
        fallbacks["fast tokenizer"] = f"`tokenizers` took {slow:,} documents, which is slower"
        work.log(f"No fast tokenizer: {fallbacks['fast tokenizer']}.")
    used = [shard.metrics for entry, (_, shard) in zip(entries, results, strict=True) if entry.file.split]
    spelling = sum(counts["rows_spelling_special_tokens"] for counts in used)
    if (as_text := sum(counts["rows_kept_as_text"] for counts in used)) and data.special_tokens == "auto":
        work.log(
            f"{as_text:,} rows spell a token that opens or ends a turn, which stays text. If their messages "
            "were rendered beforehand, set `data.special_tokens: tokens`."
        )
    if spelling > as_text:
        work.log(
            f"{spelling - as_text:,} rows spell a special token, which becomes that token; "
            "`data.special_tokens: text` keeps it as text."
        )
    dropping = sum((Counter(counts["rows_dropping"]) for counts in used), Counter[str]())
    for kind, count in dropping.items():
        work.log(f"{count:,} rows lose their {KINDS[kind]}, as `data.allow_dropping` allows.")
    built: TrainingSetMetrics = {
        **metrics,
        **sensitive,
        "rows_spelling_special_tokens": spelling,
        "rows_kept_as_text": as_text,
        "rows_dropping": dict(dropping),
        "files": len(entries),
        "rows_read": sum(c.metrics["rows_kept"] + c.metrics["rows_rejected"] for c, _ in results) + left_out,
        "rows_left_out": left_out,
        "files_stopped_at_limit": sum(work.result(e.read).metrics["stopped_at_limit"] for e in entries),
        "unused_fields": unused,
        "rows_rejected": sum(part.rows_rejected for part in parts) + too_long,
        "sample": next((shard.metrics["sample"] for _, shard in results if "sample" in shard.metrics), []),
        "fallbacks": fallbacks,
    }
    if with_images := [counts for counts in used if "images" in counts]:
        for key in ("images", "feature_tokens", "image_tokens"):
            built[key] = sum(counts[key] for counts in with_images)
        built["largest_image"] = max(counts["largest_image"] for counts in with_images)
    if resolved.output_key:
        ordered = [parts[place] for place in metrics.get("order", range(len(parts)))]
        files = [
            IndexedFile(p.name, p.records, p.shard, f)
            for p, f in zip(ordered, _fates(work.folder), strict=True)
        ]
        write_output_files(resolved, files, work.folder)
        built["output"] = resolved.output_key
    return built


def in_index_order(listed: list[Any], index: Result) -> list[Any]:
    """Reorders a list that has an entry for each of the training set's inputs."""
    return [listed[place] for place in index.metrics.get("order", range(len(listed)))]


def members(graph: Nodes, index: Result) -> list[FileNodes]:
    return in_index_order(_listed(graph), index)


def document_fates(graph: Nodes, index: Result) -> Iterator[tuple[FileNodes, np.ndarray]]:
    """Each file of the training set, with the `Fate` of each of its documents: its split, or its removal."""
    return zip(members(graph, index), _fates(index.path), strict=True)


def _fates(index: Path) -> Iterator[np.ndarray]:
    fates, starts = (np.load(index / f"{name}.npy", "r") for name in ("fates", "starts"))
    return (fates[start:end] for start, end in pairwise(starts))


class StoredShard(NamedTuple):
    file: str
    sha256: str
    split: str
    result: Result


def stored_shards(graph: Nodes, result_of: ResultOf) -> list[StoredShard]:
    """The training set's shards in its index's order. Unlike `members`, it needs no source file."""
    node = graph.node("training_set")
    listed = zip(node.subject, node.inputs["packed_shards"], strict=True)
    shards = [StoredShard(name, digest, use[0], result_of(shard)) for (name, digest), (shard, *use) in listed]
    return in_index_order(shards, result_of(node))


def first_shard(store: Store, model: dict[str, Any]) -> dict[str, Any] | None:
    """From a model's manifest to that of one of its shards, which says how it was tokenized."""
    index = store.manifest("training_set", model["inputs"]["training_set"])
    return index and store.manifest("packed_shards", index["inputs"]["packed_shards"][0][0])


def for_worker(graph: Nodes, work: Work) -> job.TrainingSet:
    resolved, index = graph.resolved, work.result(graph.node("training_set"))
    store, listed = resolved.store, stored_shards(graph, work.result)
    shards, names = [shard.result for shard in listed], tuple(shard.file for shard in listed)
    at_hand = not load_settings(store.project).ray and all(shard.location.exists() for shard in shards)
    files: job.LocalShards | RemoteShards
    if not at_hand and (table := _table(graph, work.result, work.log)):
        files = remote_shards(store, table, shards)
    else:
        files = job.LocalShards(index.path, [shard.path for shard in shards])
    sizes = index.metrics["tokens"], index.metrics["has_conversations"]
    images = training_images(graph, [shard.result for shard in listed if shard.split != "unused"])
    return job.TrainingSet(
        files, index.metrics["max_length"], resolved.recipe.data.attention, *sizes, names, images
    )


def _table(graph: Nodes, result_of: ResultOf, log: Log) -> Result | None:
    """The example table. The machine that builds the training set builds it, since it has every shard."""
    if not isinstance(store := graph.resolved.store, SharedStore):
        return None
    if "images" in (index := result_of(graph.node("training_set"))).metrics:
        return None  # Its shards are fetched whole, like its features, which are far larger.
    shards = [shard.result for shard in stored_shards(graph, result_of)]
    return example_table(store, index, shards, graph.resolved.recipe.data.attention, log)


def tokens_per_source(graph: Nodes, index: Result) -> dict[str, int]:
    """Training tokens in an epoch, for each entry of `data.sources`."""
    totals: dict[str, int] = {}
    for entry, tokens in zip(members(graph, index), index.metrics["tokens_per_member"], strict=True):
        if entry.file.split == "train":
            totals[entry.file.source.path] = totals.get(entry.file.source.path, 0) + tokens
    return dict(sorted(totals.items()))
