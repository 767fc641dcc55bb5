"""`lm-assets plan`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lm_assets.assets.kinds import open_graph
from lm_assets.assets.sweep.halving import rung_name
from lm_assets.assets.sweep.sweep import Sweep
from lm_assets.cli.recipe_choice import chosen_graph
from lm_assets.cli.terminal import print_json, say
from lm_assets.models.hardware.cards import parse_cards
from lm_assets.progress import duration
from lm_assets.recipe import overrides
from lm_assets.recipe.loader import variant_names
from lm_assets.recipe.schema import Halving
from lm_assets.reports import estimate as estimating
from lm_assets.reports.plan import as_entries, decisions, plan
from lm_assets.text_tables import aligned

_FILES_LISTED = 20
_WORTH_SAVING = 10


def run(
    recipe: str, settings: list[str], json: bool, estimate: bool, asset: str | None, gpu: str | None
) -> None:
    cards, estimate = parse_cards(gpu) if gpu is not None else None, estimate or gpu is not None
    # A setting such as `train.sharding` is checked against the count of GPUs.
    if settings and cards and cards[1] and "train.processes" not in overrides.parse(settings):
        settings = [*settings, f"train.processes={cards[1]}"]
    store = (graph := chosen_graph(recipe, settings)).store
    if halving := graph.recipe.halving:
        asset = asset or Sweep.name
    if json and not estimate:
        return print_json(plan(graph, asset))
    variants = [open_graph(store, name) for name in variant_names(store.project, graph.name)]
    if not estimate:
        decided, model = decisions(graph, asset), (graph.name, graph.recipe.result_asset)
        say("\n".join(_actions(as_entries(graph, decided))))
        built = (d for d in decided if (d.node.recipe, d.node.asset) == model and d.action == "build")
        trains = any(not decision.keeps_weights for decision in built)
        if not (trains or variants):
            return
        print()
    cost = (
        estimating.estimate_sweep(store, variants, halving, cards)
        if variants
        else estimating.estimate(graph, cards)
    )
    if json:
        return print_json(asdict(cost))
    if variants:
        print(f"The sweep has {len(variants):,} variants, and {cost.runs:,} to train.")
    if cost.runs:
        print("\n".join(_costs(cost, " them all" if cost.runs > 1 and not halving else "")))
    if cost.refusal or (cost.fits and (cards or cost.means)):
        print(cost.refusal or _fit(cost))
    if cost.runs and halving:
        print(_saving(halving, len(variants), estimating.estimate_sweep(store, variants, None, cards)))


def _saving(halving: Halving, variants: int, unhalved: estimating.Estimate) -> str:
    rungs = ", and ".join(f"{keep:,} from {rung_name(at)}" for at, keep in halving.rungs(variants))
    time = f" and about {duration(unhalved.seconds)}" if unhalved.seconds else ""
    total = f" Finishing them all would take {unhalved.steps:,} steps{time}." if unhalved.steps else ""
    return f"`halving` carries on with {rungs}.{total}"


def _fit(cost: estimating.Estimate) -> str:
    means = "".join(f"; {words}" for words in cost.means)
    host = f", which needs {cost.host_memory_gb:,.0f} GB for that" if cost.host_memory_gb else ""
    return (
        f"It fits in {cost.device_memory_gb:,.1f} GB: micro-batches of up to {cost.micro_batch_tokens:,} "
        f"tokens{means}{host}.\nThe longest row that would fit has {cost.longest_row:,} tokens."
    )


def _actions(entries: list[dict[str, Any]]) -> Iterator[str]:
    reused = [entry for entry in entries if entry["partition"] and entry["action"] == "reuse"]
    brief = len(reused) > _FILES_LISTED
    shown = [entry for entry in entries if not (brief and entry["partition"] and entry["action"] == "reuse")]
    labels = [entry["asset"] + (f"[{entry['partition']}]" if entry["partition"] else "") for entry in shown]
    yield aligned(
        [[entry["action"], label, entry["reason"]] for entry, label in zip(shown, labels, strict=True)]
    )
    if brief:
        yield f"reuse  {len(reused):,} partitions"


def _costs(cost: estimating.Estimate, whom: str) -> Iterator[str]:
    about, parts = "about" if cost.counted and not cost.sampled else "up to", []
    if cost.steps is not None:
        parts += [f"{cost.steps:,} steps", f"{about} {cost.tokens:,} tokens"]
    if cost.memory_gb:
        parts.append(f"{about} {cost.memory_gb:,.1f} GB")
    if cost.seconds:
        parts.append(f"{about} {duration(cost.seconds)}")
    if parts:
        yield f"Training{whom} takes {', '.join(parts)}."
    if cost.image_tokens:
        kept = f"Their stored features take {1000 * (cost.image_features_gb or 0):,.1f} MB."
        how = kept if cost.image_features_gb else "They are encoded as each step runs."
        yield f"Images are {cost.image_tokens:,} of the tokens. {how}"
    if times := [f"{duration(max(seconds, 1))} for {name}" for name, seconds in cost.parts.items()]:
        yield f"That is {', '.join(times)}."
    steps = sum(cost.parts.get(name, 0) for name in ("steps", "sampling", "the teacher"))
    if cost.steps and cost.parts.get("validation", 0) > max(steps, _WORTH_SAVING):
        yield "Validation takes longer than the steps. Set `data.validation` to a lower count of rows."
    if not cost.memory_gb:
        yield "There is no estimate of memory or time for this architecture."
    if not cost.counted:
        yield "The data is not tokenized yet, so this may miss validation. `lm-assets inspect` builds it."
