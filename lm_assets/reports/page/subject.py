"""Which models a report is about."""

from dataclasses import dataclass, field

from lm_assets.assets.kinds import trained_assets
from lm_assets.assets.sweep.sweep import Sweep, SweepMetrics, stored_variants
from lm_assets.recipe.loader import recipe_names, variant_names
from lm_assets.registry.references import recipe_models
from lm_assets.reports.comparison import named_models
from lm_assets.store.outputs import current_outputs
from lm_assets.store.result import Result
from lm_assets.store.store import Store


@dataclass
class Subject:
    title: str
    models: dict[str, Result] = field(default_factory=dict)
    """By name. Each is compared with the first."""
    outcomes: dict[str, str] = field(default_factory=dict)
    """How a sweep's variants ended."""
    notes: list[str] = field(default_factory=list)
    winner: str | None = None

    @property
    def focus(self) -> str:
        """The model that the page opens on."""
        return self.winner or list(self.models)[-1]


def report_subject(store: Store, refs: list[str]) -> Subject:
    """Takes names as `compare` does. A sweep that was built also gives its order, and those it dropped."""
    subject, outputs = Subject(" · ".join(refs) or "All models"), current_outputs(store)
    for ref in refs:
        is_sweep = variant_names(store.project, ref) or ref not in recipe_names(store.project)
        if is_sweep and (sweep := store.find(Sweep.name, outputs.get((ref, Sweep.name), "-"))):
            _add_sweep(store, ref, sweep, subject)
        else:
            subject.models |= named_models(store, [ref])
    subject.models = subject.models or named_models(store, refs)
    return subject


def _add_sweep(store: Store, name: str, sweep: Result, subject: Subject) -> None:
    current, ranked, variants = (
        recipe_models(store),
        stored_variants(sweep),
        variant_names(store.project, name),
    )
    metrics: SweepMetrics = sweep.metrics
    fates = metrics.get("fates", {})
    finished = {
        variant for variant in ranked if fates.get(variant, {"outcome": "finished"})["outcome"] == "finished"
    }
    rebuilt = any(current[variant][1] != ranked[variant] for variant in finished if variant in current)
    if rebuilt or (variants and set(variants) != {*ranked, *fates}):
        subject.notes.append(f"The sweep {name} has changed since its winner was chosen; build it again.")
        if built := [variant for variant in variants or ranked if variant in current]:
            subject.models |= named_models(store, built)
            return
    for variant, fingerprint in ranked.items():
        for model in filter(None, (store.find(asset, fingerprint) for asset in trained_assets())):
            subject.models[variant] = model
    subject.outcomes |= {
        variant: "{outcome} at step {step:,}".format_map(fates[variant]) for variant in fates
    }
    if (winner := metrics["winner"]) and winner["recipe"] in subject.models:
        subject.winner = winner["recipe"]
        subject.outcomes[winner["recipe"]] = f"best by {metrics['chosen_by']}"
    elif metrics["warning"]:
        subject.notes.append(metrics["warning"].splitlines()[-1])
