"""The model card: a README.md that says how a result was made."""

import io
import re
from importlib.metadata import version
from typing import Any

from ruamel.yaml import YAML

from lm_assets.assets.data.training_set import stored_shards
from lm_assets.engine.node import Node, Nodes, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.evaluation.scores import table
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.schema.named_model import model_label
from lm_assets.recipe.stored import dump_recipe
from lm_assets.store.result import CARD
from lm_assets.text_tables import fenced, literal, markdown
from lm_assets.worker.metrics import TrainingMetrics

_FILES_LISTED = 1000


def title(model: Node) -> str:
    """Recipes share results, so a result is named by its fingerprint."""
    return f"Model {model.fingerprint[:8]}"


def write_card(
    graph: Nodes, work: Work, results: dict[str, Any] | None = None, training: TrainingMetrics | None = None
) -> None:
    """`training` is the run's metrics, for as long as it is not published."""
    recipe, trained = graph.resolved.recipe, graph.node(graph.resolved.recipe.result_asset)
    metrics = training or work.result(trained).metrics
    if recipe.has_thresholds and not (results or training):
        results = work.result(graph.node("evaluation")).metrics["results"]
    origin, header = _origin(graph)
    figures = [[key, _figure(value)] for key, value in metrics.items() if isinstance(value, int | float)]
    libraries = {"lm-assets": version("lm-assets")} | metrics.get("libraries", {})
    sections = [
        f"---\n{_yaml(header)}\n---",
        f"# {title(trained)}",
        f"Built by lm_assets from {origin}. Its fingerprint, as trained, is `{trained.fingerprint}`.",
        *(_evaluation(recipe, results) if results else []),
        "## Training",
        f"On {literal(metrics['device'])}, in {metrics['precision']}, with "
        + ", ".join(f"{name} {number}" for name, number in libraries.items())
        + ".",
        markdown([["Metric", "Value"], *figures]),
        "## Data",
        markdown(_files(graph, work)),
        *_teachers(recipe),
        "## Recipe",
        fenced(_yaml(_recipe(graph.resolved)), "yaml"),
    ]
    (work.folder / CARD).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _evaluation(recipe: Recipe, results: dict[str, Any]) -> list[str]:
    tasks = [
        f"{literal(entry.label)} ran {'with' if entry.chat_template else 'without'} the chat template."
        for entry in recipe.evaluation
        if entry.task
    ]
    return ["## Evaluation", " ".join(["With 95% intervals.", *tasks]), markdown(table(results))]


def _origin(graph: Nodes) -> tuple[str, dict[str, Any]]:
    resolved = graph.resolved
    header: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lm_assets"]}
    base = f"(base weights `{graph.node('base_weights').fingerprint}`)"
    if resolved.model.recipe:
        return f"the result of another recipe {base}", header
    if not (files := resolved.pretrained):
        return f"random weights {base}", header
    if not files.commit:
        return f"a local model {base}", header
    return f"{literal(files.name)}, at revision `{files.commit}`", header | {"base_model": files.name}


def _recipe(resolved: ResolvedRecipe) -> dict[str, Any]:
    values = dump_recipe(resolved.recipe)
    values["train"]["precision"] = resolved.precision
    values["model"]["recipe"] = None
    if (adapter := resolved.recipe.adapter) and adapter.start_from:  # adapter_config.json has the rest.
        trained_with = {
            key: value for key, value in values["adapter"].items() if key not in adapter.form_keys()
        }
        values["adapter"] = trained_with | {"start_from": "another adapter"}
    return _public(values)


def _public(value: Any) -> Any:
    """Shortens each absolute path to its last part, since the rest describes the user's machine.

    An MCP server's arguments are left out, since one may be a key.
    """
    if isinstance(value, dict):
        if isinstance(command := value.get("mcp"), list):
            value = value | {"mcp": [*command[:1], "..."]}
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_public, value))
    return re.sub(r"^~?/.*/(?=.)", ".../", value) if isinstance(value, str) else value


def _files(graph: Nodes, work: Work) -> list[list[str]]:
    in_epoch = work.result(graph.node("training_set")).metrics["tokens_per_member"]
    rows = sorted(
        [
            _public(shard.file),
            "excluded" if shard.split == "unused" else shard.split,
            f"{shard.result.metrics['tokens']:,}",
            f"{tokens:,}",
            shard.sha256,
        ]
        for shard, tokens in zip(stored_shards(graph, work.result), in_epoch, strict=True)
    )
    more = [[f"{len(rows) - _FILES_LISTED:,} more", "", "", "", ""]] if rows[_FILES_LISTED:] else []
    return [["File", "Use", "Tokens", "Tokens in an epoch", "SHA-256"], *rows[:_FILES_LISTED], *more]


def _teachers(recipe: Recipe) -> list[str]:
    taught = [
        (f"The answers in {literal(_public(source.path))} are", source.answered_by)
        for source in recipe.data.taught.values()
    ]
    taught.append(("The probabilities that it learned are", recipe.objective.teacher))
    taught.append(("The grades that it was rewarded by are", recipe.objective.judge))
    return [f"{what} those of {literal(_public(model_label(model)))}." for what, model in taught if model]


def _figure(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.4f}" if abs(value) >= 0.01 else f"{value:.2g}"


def _yaml(values: dict[str, Any]) -> str:
    writer, text = YAML(pure=True), io.StringIO()
    writer.dump(values, text)
    return text.getvalue().strip()
