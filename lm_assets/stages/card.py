"""The model card: a README.md that says how a result was made."""

import io
import json
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML

from lm_assets.evaluation.scores import table
from lm_assets.stages.node import Work
from lm_assets.stages.training_set import members
from lm_assets.text_tables import fenced, literal, markdown

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph

CARD = "README.md"
_FILES_LISTED = 1000


def write_card(
    graph: "Graph", work: Work, results: dict[str, Any] | None = None, training: dict[str, Any] | None = None
) -> None:
    """`training` is the run's metrics, for as long as it is not published."""
    recipe, trained = graph.recipe, graph.node(graph.recipe.result_asset)
    metrics = training or work.result(trained).metrics
    if recipe.has_thresholds and not (results or training):
        results = work.result(graph.node("evaluation")).metrics["results"]
    origin, header = _origin(graph)
    figures = [[key, _figure(value)] for key, value in metrics.items() if isinstance(value, int | float)]
    libraries = {"lm-assets": version("lm-assets")} | metrics.get("libraries", {})
    resolved: dict[str, Any] = asdict(recipe) | {"extends": None, "sweep": {}}
    resolved["train"]["precision"], resolved["data"]["max_length"] = graph.precision, graph.max_length
    sections = [
        f"---\n{_yaml(header)}\n---",
        f"# {literal(graph.name)}",
        f"Built by lm_assets from {origin}. Its fingerprint, as trained, is `{trained.fingerprint}`.",
        *(["## Evaluation", "With 95% intervals.", markdown(table(results))] if results else []),
        "## Training",
        f"On {literal(metrics['device'])}, in {metrics['precision']}, with "
        + ", ".join(f"{name} {number}" for name, number in libraries.items())
        + ".",
        markdown([["Metric", "Value"], *figures]),
        "## Data",
        markdown(_files(graph, work)),
        "## Recipe",
        fenced(_yaml(resolved), "yaml"),
    ]
    (work.folder / CARD).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _origin(graph: "Graph") -> tuple[str, dict[str, Any]]:
    header: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lm_assets"]}
    base = f"(base weights `{graph.node('base_weights').fingerprint}`)"
    if graph.parent:
        return f"the result of the recipe {literal(graph.parent.name)} {base}", header
    if graph.model.init == "random":
        return f"random weights {base}", header
    files = graph.model_files
    if files.local:
        return f"the folder {literal(files.name)} {base}", header
    return f"{literal(files.name)}, at revision `{files.commit}`", header | {"base_model": files.name}


def _files(graph: "Graph", work: Work) -> list[list[str]]:
    in_epoch = work.result(graph.node("training_set")).metrics["tokens_per_member"]
    rows = sorted(
        [
            entry.file.name,
            entry.file.split or "excluded",
            f"{work.result(entry.shard).metrics['tokens']:,}",
            f"{tokens:,}",
            entry.corpus.inputs["file"],
        ]
        for entry, tokens in zip(members(graph), in_epoch, strict=True)
    )
    more = [[f"{len(rows) - _FILES_LISTED:,} more", "", "", "", ""]] if rows[_FILES_LISTED:] else []
    return [["File", "Use", "Tokens", "Tokens in an epoch", "SHA-256"], *rows[:_FILES_LISTED], *more]


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"


def _yaml(values: dict[str, Any]) -> str:
    writer, text = YAML(pure=True), io.StringIO()
    writer.dump(json.loads(json.dumps(values)), text)
    return text.getvalue().strip()
