"""What one entry of `evaluation` asks, as tokens. It is stored, and is no asset of its own."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from lm_assets.data.index import Fate
from lm_assets.data.shards import read_columns
from lm_assets.data.sources import file_kind, files_of
from lm_assets.errors import UserError
from lm_assets.evaluation import questions
from lm_assets.models.context import context_length
from lm_assets.recipe.schema import Evaluation
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.stages.raw_corpus import Snapshot
from lm_assets.stages.training_set import members
from lm_assets.store.hashing import hash_value
from lm_assets.training.job import QUESTIONS

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph

_KEYS = ("metric", "limit", "prompt", "cue", "max_new_tokens", "choices")


def node(graph: "Graph", entry: Evaluation) -> Node:
    tokenizing, context = graph.tokenizing, context_length(graph.config) or 1 << 20
    files = files_of(graph.store.project, entry.source, "evaluation") if entry.source else []
    snapshots = [Snapshot.take(graph.store, file) for file in files]
    settings = settings_of("evaluation", entry, _KEYS) | tokenizing.settings
    settings["length"] = graph.max_length if entry.metric == "loss" else context
    inputs: dict[str, Any] = dict(tokenizing.inputs)
    if entry.metric == "multiple_choice":
        entries, needs = [], []
        inputs["files"] = [[s.digest, file_kind(s.file.path), hash_value(s.format_code)] for s in snapshots]
        settings |= settings_of("source", entry.source, ("columns", "format", "encoding", "sheet"))
    elif files:
        entries = [graph.file_nodes(file) for file in files]
        for own in entries:
            own.corpus.hidden = own.shard.hidden = True
        needs = [own.shard for own in entries]
    else:
        entries, needs = members(graph), [graph.node("training_set")]
    inputs["data"] = [need.fingerprint for need in needs]

    def each_file(work: Work) -> Iterator[Iterator[questions.Question]]:
        tokenizer = None if entry.metric == "loss" else tokenizing.load()
        for snapshot in snapshots if entry.metric == "multiple_choice" else ():
            with snapshot.opened(work.folder) as file:
                yield iter([*questions.for_choices(file, snapshot.format_code, entry, tokenizer, context)])
        for place, own in enumerate(entries):
            shard, chosen, hashes = work.result(own.shard), None, None
            if not files:
                fates, starts = (np.load(work.inputs[0].path / f"{x}.npy", "r") for x in ("fates", "starts"))
                chosen = fates[starts[place] : starts[place + 1]] == Fate.VALIDATION
                hashes = set(read_columns(shard.path, ["hash"])[0][chosen].tolist())
            if entry.metric == "loss":
                yield questions.for_loss(shard.path, chosen, graph.max_length)
            else:
                records = work.result(own.corpus).path
                yield questions.for_generation(own.file.name, records, hashes, entry, tokenizer, context)

    def build(work: Work) -> dict[str, Any]:
        names, count = [file.name for file in files] or [own.file.name for own in entries], 0
        asked = ({"source": name} | q for name, own in zip(names, each_file(work), strict=True) for q in own)
        with (work.folder / QUESTIONS).open("w") as out:
            for question in islice(asked, entry.limit):
                out.write(json.dumps(question) + "\n")
                count += 1
        if not count:
            raise UserError(
                f"evaluation: `{entry.label}` has no row to score; check its source or the split."
            )
        return {"examples": count}

    return Node(graph.name, "questions", 1, settings, inputs, build, needs, hidden=True)
