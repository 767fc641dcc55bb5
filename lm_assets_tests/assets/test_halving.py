import json
import re
import shutil

import dagster as dg
import pytest

from lm_assets import api
from lm_assets.assets.sweep.halving import Standing, survivors
from lm_assets.backends.local import LocalBackend
from lm_assets.cli.main import main
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.schema import Halving
from lm_assets.training.loop import Loop
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, losses, run_here

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]
RATES = [0.0001, 0.001, 0.003, 0.01]
WORST, POOR, GOOD, BEST = NAMES = [f"lr-lr{rate}" for rate in RATES]
FATES = {WORST: ("dropped", 2), POOR: ("dropped", 2), GOOD: ("dropped", 4), BEST: ("finished", 6)}
WEIGHTS = "adapter_model.safetensors"


def sweep(project, rates=RATES, **changes):
    own = {
        "adapter": {"init": "default", "dropout": 0.1},
        "data": {"validation": 4},
        "train": {"steps": 6, "batch_size": 2},
        "sweep": {"train.learning_rate": rates},
        "halving": {"at": [2, 4], "keep": [2, 1]},
    }
    return project.recipe("lr", **own | changes)


def fates(result):
    return {name: (fate["outcome"], fate["step"]) for name, fate in result.metrics["fates"].items()}


def states(project):
    entries = json.loads(project.command("status", "--json"))["assets"]
    return {own["recipe"]: (own["state"], own["step"]) for own in entries if own["asset"] == "lora_adapter"}


def planned_steps(project, name="lr"):
    return json.loads(project.command("plan", name, "--estimate", "--json"))["steps"]


@pytest.fixture
def taken(monkeypatch):
    """The rate and number of each step that is trained."""
    steps, apply = [], Loop.apply

    def counted(loop, step, work):
        steps.append((loop.train.learning_rate, step))
        return apply(loop, step, work)

    monkeypatch.setattr(Loop, "apply", counted)
    return steps


@pytest.fixture(scope="module")
def whole(tmp_path_factory, llama):
    """The same sweep, with each variant trained at one go."""
    project = sweep(Project(tmp_path_factory.mktemp("whole"), llama), halving=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        project.build("lr", "sweep")
    return project


def assert_as_unbroken(result, whole, name):
    unbroken = api.load("lora_adapter", name, whole.path)
    assert result.fingerprint == unbroken.fingerprint
    assert (result.path / WEIGHTS).read_bytes() == (unbroken.path / WEIGHTS).read_bytes()
    assert losses(result) == losses(unbroken)
    assert result.metrics["held_out"] == unbroken.metrics["held_out"]


@pytest.mark.slow
def test_survivors_equal_their_unbroken_runs_and_losers_can_be_finished(
    project, whole, taken, monkeypatch, capfd
):
    assert planned_steps(sweep(project)) == 4 * 2 + 2 * 2 + 2
    assert "Finishing them all would take 24 steps" in project.command("plan", "lr")
    monkeypatch.chdir(project.path)
    assert main(["build", "lr", "--json"]) == 0
    last = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert len(taken) == 14
    result = api.load("sweep", "lr", project.path)
    assert fates(result) == FATES
    assert [[row[0], row[2]] for row in result.metrics["table"]] == [
        ["recipe", "outcome"],
        [BEST, "finished at step 6"],
        [GOOD, "dropped at step 4"],
        [POOR, "dropped at step 2"],
        [WORST, "dropped at step 2"],
    ]
    assert result.metrics["winner"] == whole.manifest("sweep", "lr")["metrics"]["winner"]
    assert (last["recipe"], last["fingerprint"]) == (BEST, result.metrics["winner"]["fingerprint"])
    assert_as_unbroken(api.load("lora_adapter", BEST, project.path), whole, BEST)
    assert states(project) == {
        WORST: ("paused", 2),
        POOR: ("paused", 2),
        GOOD: ("paused", 4),
        BEST: ("built", 6),
    }
    sample = api.load("lora_adapter", project.manifest("paused", GOOD)["fingerprint"], project.path).metrics[
        "held_out"
    ]
    assert sample["before"] == api.load("lora_adapter", GOOD, whole.path).metrics["held_out"]["before"]

    assert "nothing to remove" in project.command("gc", "--delete")
    assert planned_steps(project, GOOD) == 2
    taken.clear()
    assert_as_unbroken(project.build(GOOD), whole, GOOD)
    assert states(project)[GOOD] == ("built", 6)
    assert not (project.path / "outputs" / GOOD / "paused").exists()
    assert project.build("lr", "sweep").fingerprint == result.fingerprint
    assert taken == [(0.003, 5), (0.003, 6)]


@pytest.mark.slow
def test_a_killed_sweep_carries_on_to_the_same_decisions(project, whole, taken, monkeypatch):
    apply = Loop.apply

    def killed(loop, step, work):
        if (loop.train.learning_rate, step) == (0.01, 3):
            raise KeyboardInterrupt
        return apply(loop, step, work)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "apply", killed)
        sweep(project).build("lr", "sweep")
    assert states(project)[BEST] == ("stopped", 2)
    project.command("gc", "--delete")
    assert planned_steps(project) == 4
    project.write("recipes/lr.yaml", "sweep: [")
    project.command("gc", "--delete")
    taken.clear()
    assert sweep(project).build(WORST) and taken == [(0.0001, step) for step in (3, 4, 5, 6)]
    project.command("plan", "lr")  # It replays the rungs so far, and must not link their models again.
    assert not (project.path / "outputs" / WORST / "paused").exists()
    assert fates(project.build("lr", "sweep")) == FATES
    assert [step for rate, step in taken if rate == 0.01] == [3, 4, 5, 6]
    assert_as_unbroken(api.load("lora_adapter", BEST, project.path), whole, BEST)


def test_variants_that_were_finished_before_are_judged_at_the_rungs(project, whole, taken):
    shutil.copytree(whole.path, project.path, symlinks=True, dirs_exist_ok=True)
    assert fates(sweep(project).build("lr", "sweep")) == FATES
    assert max(step for _, step in taken) == 4


def test_a_variant_that_diverges_loses_and_the_best_that_was_dropped_may_take_its_place(
    project, taken, monkeypatch
):
    validate = Loop._validate

    def overflowing(loop, step):
        if (loop.train.learning_rate, step) == (0.01, 6):
            monkeypatch.setattr(loop.objective, "validate", lambda *_: (float("nan"), {}))
        return validate(loop, step)

    monkeypatch.setattr(Loop, "_validate", overflowing)
    result = sweep(project, [1e30, 0.003, 0.01], halving={"at": 3, "keep": 1}).build("lr", "sweep")
    (wild, (outcome, _)), *others = fates(result).items()
    assert (outcome, dict(others)) == ("diverged", {GOOD: ("finished", 6), BEST: ("diverged", 6)})
    assert [row[0] for row in result.metrics["table"][1:]] == [GOOD, BEST, wild]
    assert result.metrics["winner"]["recipe"] == GOOD

    taken.clear()
    with pytest.raises(UserError, match="Every variant diverged"):
        sweep(project, [1e30, 0.01], halving={"at": 3, "keep": 1}).build("lr", "sweep")
    assert not taken


@pytest.mark.parametrize(
    "changes",
    [
        {"adapter": None, "train": {"steps": 6, "batch_size": 2, "validate_every": 3, "keep_best": True}},
        {
            "objective": {"type": "dpo"},
            "adapter": {"init": "default"},
            "train": {"steps": 6, "batch_size": 2, "schedule": "wsd", "warmup": 1},
        },
    ],
)
def test_other_kinds_of_run_survive_bit_for_bit(project, tmp_path, changes):
    other = Project(tmp_path / "other", project.model)
    for own in (project, other):
        if "objective" in changes:
            own.write(
                "data/a.jsonl", [{"prompt": f"Q{n}?", "chosen": "Yes.", "rejected": "No"} for n in range(20)]
            )
        sweep(own, [0.001, 0.003], halving={"at": 4, "keep": 1}, **changes)
    winner = project.build("lr", "sweep").metrics["winner"]
    carried, unbroken = (own.build(winner["recipe"]) for own in (project, other))
    assert (carried.fingerprint, carried.metrics["resumed_from_step"]) == (unbroken.fingerprint, 4)
    assert losses(carried) == losses(unbroken)
    assert (
        next(carried.path.glob("*.safetensors")).read_bytes()
        == next(unbroken.path.glob("*.safetensors")).read_bytes()
    )


def test_a_higher_rate_than_the_leaders_keeps_a_place_unless_it_has_learned_nothing():
    def kept(keep, *entries):
        ranked = [Standing(str(place), rate, loss, 2.0) for place, (rate, loss) in enumerate(entries)]
        return "".join(own.name for own in survivors(ranked, keep))

    assert kept(2, (2, 1.0), (1, 1.1), (2, 1.2), (4, 1.3), (8, 1.4)) == "03"
    assert kept(3, (2, 1.0), (4, 1.1), (1, 1.2), (8, 1.3)) == "012"
    assert kept(2, (2, 1.0), (1, 1.1), (4, 2.5)) == "01"
    assert kept(1, (2, 1.0), (4, 1.1)) == "0"


def test_the_default_rungs_train_224_of_the_800_steps_of_sixteen_variants(project):
    swept = {"train.learning_rate": RATES, "adapter.rank": [2, 4, 8, 16]}
    assert (
        planned_steps(sweep(project, sweep=swept, train={"steps": 50}, halving=True))
        == 16 * 7 + 4 * 13 + 2 * 30
    )
    assert [Halving().rungs(count) for count in (3, 9)] == [[(0.15, 2)], [(0.15, 3), (0.4, 2)]]


def test_the_sweeps_tag_leaves_the_variants_to_the_sweep(project):
    graph = api.definitions(sweep(project).path).resolve_asset_graph()
    assert dg.AssetSelection.from_string("tag:sweep=lr").resolve(graph) == {dg.AssetKey(["lr", "sweep"])}
    assert "edit that file" in project.command("build", "lr", "--set", "train.seed=1", status=1)
    project.write("recipes/heir.yaml", "extends: lr")
    assert not any(load_recipe(project.path, name).halving for name in ("heir", BEST))


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"sweep": {}}, "needs a `sweep` in the same file"),
        ({"data": {"validation": 0}}, "set `data.validation`"),
        ({"sweep": {"data.max_length": [64, 96, 128]}}, "varies `data.max_length`"),
        ({"sweep": {"data": [{"train_on": "all"}, {}, {"bos": "never"}]}}, "varies `data.train_on`"),
        ({"sweep": {"model.add_tokens": [["<a>"], ["<b>"], []]}}, "varies `model.add_tokens`"),
        ({"sweep": {"objective.beta": [0.1, 1, 2]}, "objective": {"type": "dpo"}}, "varies `objective.beta`"),
        ({"sweep": {"model.name": ["a", "b", "c"]}, "objective": {"type": "dpo"}}, "varies `model.name`"),
        ({"sweep": {"halving.at": [1, 2]}}, "cannot be swept"),
        ({"retrain": True}, "cannot be combined with `retrain`"),
        ({"halving": {"at": [0.5, 4]}}, "halving.at: must be"),
        ({"halving": {"at": [4, 2]}}, "halving.at: must be"),
        ({"halving": {"keep": 2}}, "one count for each"),
        ({"halving": {"keep": [4, 2]}}, "from below the 4 variants"),
        ({"halving": True, "sweep": {"train.seed": [0, 1]}}, "would drop none"),
        ({"halving": {"at": 6}}, "ends at step 6"),
    ],
)
def test_halving_is_refused_where_it_cannot_work(project, changes, fault):
    assert fault in sweep(project, **changes).command("plan", "lr", status=1)


def test_models_with_other_tokenizers_are_refused_before_training(project):
    other = tiny.save(project.path / "other", template="{{ messages }}")
    sweep(project, sweep={"model.name": [str(project.model), str(other)]}, halving={"at": 2, "keep": 1})
    with pytest.raises(UserError, match="differ in tokenizer or chat template"):
        project.build("lr", "sweep")


def test_the_winner_of_any_sweep_is_a_ref(project, whole):
    assert "`lr-winner` for the best" in sweep(project).command("tag", "lr", "prod", status=1)
    assert "lm-assets build lr/sweep" in project.command("tag", "lr-winner", "prod", status=1)
    shutil.copytree(whole.path, project.path, symlinks=True, dirs_exist_ok=True)
    assert "the winner of the sweep" in project.command("tag", BEST, "lr-winner", status=1)
    assert project.command("plan", "lr-winner") == project.command("plan", BEST)
    assert project.command("trace", "lr-winner").startswith(f"{BEST}/lora_adapter")
    (project.path / "recipes/lr.yaml").unlink()
    project.command("tag", "lr-winner", "prod")
    assert project.manifest("prod", "tags") == whole.manifest("lora_adapter", BEST)


@pytest.mark.slow
@pytest.mark.parametrize("halving", [False, {"at": 2, "keep": 1}])
def test_a_recipe_that_starts_from_the_winner_builds_the_sweep_and_follows_it(project, halving):
    def child(name, parent):
        own = {"adapter": {"init": "default"}, "train": {"steps": 1}, "data": {"validation": 0}}
        return project.recipe(name, model={"name": None, "recipe": parent}, **own)

    sweep(project, RATES[:2], halving=halving)
    assert "lr/sweep" in child("child", "lr-winner").to_build("child")
    built = project.build("child")
    assert "lora_adapter" not in child("named", POOR).to_build("child")
    assert project.build("named").fingerprint == built.fingerprint
    sweep(project, RATES[1:3], halving=halving)
    assert "lora_adapter" in project.to_build("child")
    assert project.build("child", "base_weights").manifest["inputs"] == {
        "model": project.manifest("merged_model", GOOD)["fingerprint"]
    }
    assert child("own", "lr").graph("own").layout["base_weights"] == ["lr/merged_model"]


def test_a_winner_cannot_be_named_in_a_circle_or_where_its_kind_is_open(project):
    project.recipe("child", adapter={"start_from": {"recipe": "lr-winner"}})
    assert sweep(project).graph("child").layout["lora_adapter"][-1] == "lr/sweep"
    for swept, fault in (
        ({"adapter": [{}, None]}, "varies `adapter`"),
        ({"model.name": ["a", "b"]}, "varies `model.name`"),
        ({"adapter.start_from": ["a", {"recipe": "child"}]}, "goes in a circle"),
    ):
        with pytest.raises(UserError, match=re.escape(fault)):
            project.recipe("lr", sweep=swept).graph("child")
    assert project.recipe("lr-winner").graph("child").layout["lora_adapter"][-1] == "lr-winner/lora_adapter"
