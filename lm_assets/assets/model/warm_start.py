"""Lets a run start from the checkpoint of one with another budget, where the two were alike until then."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from lm_assets.data.dataset.order import Budget
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.progress import Log
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.recipe.schema import Train
from lm_assets.store.store import Store
from lm_assets.training.checkpoint.checkpoints import Checkpoints, checkpoint_name
from lm_assets.training.checkpoint.run_state import RunState
from lm_assets.training.optim.auto_rate import length_factor
from lm_assets.training.optim.schedule import branching_step, learning_rate, validated_steps
from lm_assets.training.rollouts.sample_log import SampleLog

# Two runs are compared by what these keys make each step do, and not by their values.
_SCHEDULE_KEYS = (
    *("steps", "epochs", "tokens", "drop_last", "stop_at_step"),
    *("schedule", "warmup", "decay", "min_learning_rate", "validate_every", "keep_best", "patience"),
)

Identity = dict[str, Any]


@dataclass(frozen=True)
class Start:
    run: str
    """The fingerprint of the run that saved it."""
    step: int
    state: RunState
    """As the run that carries on would have it at that step."""


def checkpoints_of(store: Store, fingerprint: str) -> Checkpoints:
    return Checkpoints(store.run_folder(fingerprint), store.run_url(fingerprint))


def budget_of(resolved: ResolvedRecipe, sizes: Any, train: Train | None = None) -> Budget:
    """`sizes` are the metrics of the training set."""
    return Budget(
        train or resolved.recipe.train, sizes["train_examples"], sizes["tokens"], sizes["max_length"]
    )


class WarmStart:
    """Where a run that has no result can start. `runs` are all those of its asset."""

    def __init__(
        self, resolved: ResolvedRecipe, identity: Identity, sizes: Any, runs: Iterable[Identity]
    ) -> None:
        self.resolved, self.store, self.sizes = resolved, resolved.store, sizes
        self.fingerprint, self.budget = identity["fingerprint"], budget_of(resolved, sizes)
        self.reached = max(checkpoints_of(self.store, self.fingerprint).steps(), default=0)
        """The step of this run's last checkpoint."""
        self.starts: list[Start] = []
        """The furthest first."""
        self._obstacles: list[tuple[int, str]] = []
        fixed = _invariants(identity)
        for run in runs:
            if run["fingerprint"] != self.fingerprint and _invariants(run) == fixed:
                self.starts += self._starts_in(run)
        self.starts.sort(key=lambda start: -start.step)

    @property
    def done(self) -> int:
        """The steps that need no training."""
        return self.starts[0].step if self.starts else self.reached

    def remarks(self) -> list[str]:
        """Which checkpoint it starts from, and why it cannot start from a later one."""
        remarks = [self._described(start) for start in self.starts[:1]]
        step, obstacle = max(self._obstacles, default=(0, ""))
        return remarks + [obstacle] * (step > self.done)

    def take_over(self, log: Log) -> None:
        """Copies the best checkpoint into this run's folder, so that it resumes as after any stop."""
        while self.starts and not self._copied(self.starts[0]):
            start = self.starts.pop(0)
            log(f"Passing over the damaged checkpoint {checkpoint_name(start.step)} of {start.run[:8]}.")

    def _copied(self, start: Start) -> bool:
        store, runs = self.store, (self.fingerprint, start.run)
        if self.resolved.recipe.objective.type == "grpo":
            ours, theirs = (SampleLog(store.run_folder(run), store.run_url(run)) for run in runs)
            ours.take_over(theirs, start.step)
        into, source = (checkpoints_of(store, run) for run in runs)
        return into.copy(source, start.step, vars(start.state))

    def _described(self, start: Start) -> str:
        left = self.budget.steps - start.step
        work = f"{left:,} step{'s are' if left > 1 else ' is'} left" if left else "nothing is trained"
        return f"it carries on from step {start.step:,} of the run {start.run[:8]}, so {work}"

    def _starts_in(self, run: Identity) -> Iterator[Start]:
        schedule = {key: stored_setting(run["settings"], f"train.{key}") for key in _SCHEDULE_KEYS}
        theirs = budget_of(self.resolved, self.sizes, replace(self.budget.train, **schedule))
        name, checkpoints = run["fingerprint"], checkpoints_of(self.store, run["fingerprint"])
        kept, shared = checkpoints.steps(), min(theirs.steps, self.budget.steps)
        alike, difference = self._last_common_step(theirs, shared)
        # That a run's decay is of no use to a longer one is not worth a remark.
        most = branching_step(theirs, True) or shared

        def note(step: int, obstacle: str) -> None:
            whose = f"step {step:,} of the run {name[:8]}"
            self._obstacles.append((min(step, most), f"it cannot carry on from {whose}, since {obstacle}"))

        if self.budget.train.stop_at_step and alike == self.budget.steps and alike not in kept:
            note(alike, "it kept no checkpoint there: see `train.checkpoint_every` and `keep_checkpoints`")
        elif not kept and theirs.steps < self.budget.steps and self.store.manifest(run["asset"], name):
            unkept = "it kept no checkpoint: set `train.keep_checkpoints: 1` from the start"
            note(shared, difference or unkept)
        for step in kept:
            if self.reached < step <= shared and (saved := checkpoints.state(step)):
                state = RunState(**saved)
                if obstacle := difference if step > alike else self._other_validations(theirs.train, state):
                    note(step, obstacle)
                else:
                    yield Start(name, step, state.with_validations(self._validated(step)))

    def _last_common_step(self, theirs: Budget, most: int) -> tuple[int, str]:
        """The last step that the two runs take alike, and why the next one differs."""
        ours, adapter, differences = self.budget, self.resolved.recipe.adapter, [(most, "")]
        differing = (at for at in range(1, most + 1) if _rate(ours, at) != _rate(theirs, at))
        if step := next(differing, None):
            differences.append((step - 1, f"the rate differs from step {step:,}: {_remedy(ours, theirs)}"))
        shorter = min(ours, theirs, key=lambda budget: budget.total)
        if ours.total != theirs.total and shorter.full_steps < most:
            why = f"step {shorter.steps:,} is short in one of them: `train.drop_last: true` avoids that"
            differences.append((shorter.full_steps, why))
        if adapter and adapter.type == "adalora" and ours.planned != theirs.planned:
            unpruned = min(adapter.adalora.phases(budget.planned)[0] for budget in (ours, theirs))
            why = "AdaLoRA prunes by the length of the run: use `adapter.start_from`"
            differences.append((unpruned, why))
        return min(differences)

    def _validated(self, step: int) -> list[int]:
        """The steps up to this one that an unbroken run validates."""
        due = sorted({*validated_steps(self.budget), self.budget.steps})
        return [at for at in due if at <= step] if self.sizes["validation_examples"] else []

    def _other_validations(self, theirs: Train, state: RunState) -> str | None:
        """Why the checkpoint's validations do not serve this run. Only its last step can still be added."""
        train, due = self.budget.train, self._validated(state.step)
        had = [step for step, _ in state.validations]
        if train.keep_best and had and not theirs.keep_best:
            return "that run did not keep its best weights: remove `train.keep_best`"
        if set(due) - {*had, state.step} or (train.keep_best and had and state.best[0] not in due):
            setting = f"set `train.validate_every: {had[0]}`" if had else "remove `train.validate_every`"
            return f"that run validated other steps: {setting}"
        for count in range(1, len(due)) if train.patience else ():
            if state.with_validations(due[:count]).out_of_patience(train):
                return f"`train.patience` ends this run at step {due[count - 1]:,}"
        return None


def _invariants(run: Identity) -> list[Any]:
    """What two runs must share. A budget decides which rows have reference scores, but not what those are."""
    free, contents = {f"train.{key}" for key in _SCHEDULE_KEYS}, run.get("contents", {})
    settings = {key: value for key, value in run["settings"].items() if key not in free}
    inputs = {key: contents.get(str(value), value) for key, value in run["inputs"].items()}
    inputs.pop("reference_scores", None)
    return [run["version"], settings, inputs]


def _rate(budget: Budget, step: int) -> float:
    """For comparing two runs of one model. What `auto` gives them differs only by their lengths."""
    peak = budget.train.learning_rate
    return learning_rate(budget, step, length_factor(budget) if peak == "auto" else peak or 0.0)


def _remedy(ours: Budget, theirs: Budget) -> str:
    if theirs.train.rate_goes_by_length:
        return f"a {theirs.train.schedule} rate goes by the run's length; use `train.schedule: wsd` instead"
    if ours.train.rate_goes_by_length:
        return f"set `train.schedule: {theirs.train.schedule}`"
    if max(ours.warmup, 1) != max(theirs.warmup, 1):
        return f"set `train.warmup: {theirs.warmup}`, as that run had"
    return "one of them has begun its decay there"
