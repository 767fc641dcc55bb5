"""A result's metrics, as the UI shows them."""

import json
from contextlib import suppress
from typing import Any

import dagster as dg

from lm_assets.defs import pictures
from lm_assets.errors import UserError
from lm_assets.evaluation.scores import SIDES, table
from lm_assets.models.eva_ranks import allocate, read_spectra
from lm_assets.progress import printable
from lm_assets.stages.graph import Graph
from lm_assets.stages.node import Node
from lm_assets.stages.training_set import tokens_per_source
from lm_assets.store.result import Result
from lm_assets.text_tables import fenced, markdown


def describe(graph: Graph, node: Node, result: Result, built: bool) -> dict[str, Any]:
    metrics = result.metrics
    shown: dict[str, Any] = {
        key: value for key, value in metrics.items() if isinstance(value, int | float | str)
    }
    shown |= {"reused": not built, "path": dg.MetadataValue.path(result.location)}
    if metrics.get("sample"):
        shown["sample"] = dg.MetadataValue.md(marked_markdown(metrics["sample"]))
    if node.asset == "training_set":
        shown |= {f"removed_{why}": count for why, count in metrics["rows_removed"].items() if count}
        shown["tokens_per_source"] = dg.MetadataValue.json(tokens_per_source(graph, result))
        shown["token_lengths"] = pictures.length_histogram(metrics["length_histogram"], metrics["max_length"])
    if node.asset == "svd_checkpoint" and graph.recipe.adapter:
        with suppress(UserError):  # Training reports a rank that the data cannot give.
            shown["rank_per_layer"] = pictures.rank_map(
                allocate(read_spectra(result.path), graph.recipe.adapter)
            )
    if "train_loss" in metrics:
        shown["loss_curve"] = pictures.loss_curve(json.loads((result.path / "losses.json").read_bytes()))
        for name, link in metrics["trackers"].items():
            shown[name] = (
                dg.MetadataValue.url(link) if link.startswith("http") else dg.MetadataValue.path(link)
            )
    if node.asset == "evaluation":
        shown["scores"] = dg.MetadataValue.md(markdown(table(metrics["results"])))
        for label, found in metrics["results"].items():
            name, score = next(iter(found["scores"].items()))
            shown |= {f"{label} {name} ({side})": float(score[side]["value"]) for side in SIDES}
    if node.asset == "hub_upload":
        shown["url"] = dg.MetadataValue.url(metrics["url"])
    if "ranks" in metrics:
        shown["rank_per_layer"] = pictures.rank_map(metrics["ranks"])
    if "held_out" in metrics:
        shown["held_out"] = dg.MetadataValue.json(metrics["held_out"])
    return shown


def marked_markdown(stretches: list[tuple[str, bool]]) -> str:
    """A diff block: the user's text stays text inside it, and trained stretches are marked with +."""
    lines = [
        f"{'+' if trained else ' '} {line}"
        for text, trained in stretches
        for line in printable(text).replace("\n", "↵\n").removesuffix("\n").split("\n")
    ]
    return "Lines marked + are trained on.\n\n" + fenced("\n".join(lines), "diff")
