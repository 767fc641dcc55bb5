"""What the UI is given to show, without a browser."""

import threading
from contextlib import chdir

import dagster as dg
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.loader import LoadingContextForTest

from lm_assets.defs.launch import launch
from lm_assets.defs.metadata import describe
from lm_assets.defs.project import project_definitions
from lm_assets.evaluation import review_text
from lm_assets.reports import figures
from lm_assets_tests import tiny
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import ORDERS
from lm_assets_tests.training.sampled import GRPO, prompted

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]
QUICK = {"adapter": {"init": "default"}, "train": {"steps": 2}}


@pytest.fixture
def instance():
    with dg.instance_for_test() as instance:
        yield instance


def materialize(project, instance, *assets):
    """As the command line does, with definitions of its own."""
    job = project_definitions(project.path).resolve_implicit_global_asset_job_def()
    return job.execute_in_process(instance=instance, asset_selection=list(map(dg.AssetKey, assets)))


def served(project):
    with DefinitionsLoadContext.scoped(DefinitionsLoadContext(DefinitionsLoadType.INITIALIZATION)):
        return project_definitions(project.path).resolve_asset_graph()


def unsynced(graph, instance):
    resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
    return {key.path[-1] for key in graph.get_all_asset_keys() if resolver.get_status(key).value == "STALE"}


@pytest.mark.slow
def test_what_the_plan_would_build_is_unsynced_until_any_process_builds_it(project, instance):
    data = project.write("data/a.jsonl", ORDERS[:20])
    project.recipe(**QUICK)
    materialize(project, instance, "serving_adapter")
    assert unsynced(served(project), instance) == set()

    for blank_lines in (1, 2):  # The tokens stay the same, so building the training set settles the rest.
        data.write_text(data.read_text() + "\n" * blank_lines)
        graph = served(project)
        assert unsynced(graph, instance) == {"training_set", "lora_adapter", "serving_adapter"}
        assert {"training_set", "lora_adapter"} < project.to_build().keys()
        materialize(project, instance, "training_set")
        assert project.to_build() == {}
        assert unsynced(graph, instance) == unsynced(served(project), instance) == set()

    project.recipe(**QUICK | {"train": {"steps": 1}})
    graph = served(project)
    materialize(project, instance, "lora_adapter")
    assert unsynced(graph, instance) == {"serving_adapter"}


def test_each_recipe_that_does_not_load_shows_its_fault(project, instance):
    project.recipe().recipe("typo", train={"step": 1}).recipe("my *recipe").recipe("a-b").recipe("a__b")
    definitions = project_definitions(project.path)
    graph, sensor = definitions.resolve_asset_graph(), definitions.resolve_sensor_def("recipe_faults")
    faults = [graph.get(key) for key in sorted(graph.get_all_asset_keys()) if key.path[-1] == "recipe_fault"]
    starts = [
        "recipes/a__b.yaml: Dagster cannot",
        r"recipes/my \*recipe.yaml: rename it",
        "recipes/typo.yaml",
    ]
    assert [fault.description[: len(start)] for fault, start in zip(faults, starts, strict=True)] == starts
    assert dg.AssetKey(["typo", "lora_adapter"]) in faults[2].child_keys

    first = sensor.evaluate_tick(dg.build_sensor_context(instance))
    assert [event.passed for event in first.asset_events] == [False] * 3
    project.recipe("typo")
    (mended,) = sensor.evaluate_tick(dg.build_sensor_context(instance, first.cursor)).asset_events
    assert (mended.asset_key, mended.passed) == (faults[2].key, True)


def test_an_adapter_shows_what_matters_first_and_rounded(project, instance):
    project.recipe(**QUICK)
    events = materialize(project, instance, "lora_adapter").get_asset_materialization_events()
    shown = {key: entry.value for key, entry in events[-1].materialization.metadata.items()}
    assert list(shown)[:6] == ["val_loss", "base_val_loss", "train_loss", "loss_curve", "tokens", "path"]
    assert shown["val_loss"] == round(project.manifest("lora_adapter")["metrics"]["val_loss"], 3)
    assert shown["path"] == str(project.path / "outputs/default/lora_adapter")


def test_a_grpo_adapter_leads_with_its_reward_and_plots_no_loss(project):
    result = prompted(project, GRPO, data={"validation": 2}, train={"steps": 1}).build()
    shown = list(describe(project.graph(), result, True))
    assert shown[:4] == ["val_reward", "base_val_reward", "train_reward", "reward_curve"]
    assert "loss_curve" not in shown


def test_a_dpo_adapter_leads_with_its_accuracy_and_has_the_baseline_of_its_evaluation(project):
    data = {"sources": ["bundled:order_pairs.jsonl"], "limit": 8, "validation": 3}
    project.recipe(**QUICK, data=data, objective={"type": "dpo"})
    adapter, scores = (
        describe(project.graph(), project.build(asset=asset), True) for asset in (None, "evaluation")
    )
    assert list(adapter)[:4] == ["val_accuracy", "val_margin", "accuracy_curve", "margin_curve"]
    assert adapter["base_val_accuracy"] == scores["validation accuracy (base)"] == 0.5


def test_a_models_summary_gives_the_share_of_targets_that_max_length_cut_off(project):
    def examples_and_summary(**data):
        result = project.recipe(**QUICK, data=data).build()
        return project.examples(), project.graph().kinds["lora_adapter"].summary(
            project.graph(), result, True
        )

    project.write("data/a.jsonl", [{"prompt": "Tea?", "completion": "yes " * count} for count in (2, 50)])
    (whole, silent), (cut, summary) = examples_and_summary(), examples_and_summary(max_length=32)
    kept, meant = (sum(sum(row["loss_mask"]) for row in rows) for rows in (cut, whole))
    assert f"{1 - kept / meant:.1%} of the data's targets were lost" in summary
    assert "were lost" not in silent


@pytest.mark.parametrize("text", ["word " * 100, "x" * 500, "質問" * 200, "\t" * 40 + "end"], ids=len)
def test_a_long_line_of_an_answer_is_wrapped_to_the_page_and_loses_nothing(text):
    answer = {"source": "a.csv", "row": 1, "score": 0, "other_score": None, "other_answer": None}
    lines = review_text.markdown([answer | {"answer": f"<{text}>"}], "f1", "base").split("\n")[3:-1]
    assert max(len(line.encode("shift_jis")) for line in lines) <= 120  # It has a byte for each column.
    assert "".join("".join(lines).split()) == f"Answer<{''.join(text.split())}>"


@pytest.mark.parametrize("depth", [1, 2])
def test_the_rank_map_numbers_whole_layers(depth, monkeypatch):
    monkeypatch.setattr(figures, "_markdown", lambda axes, title: axes)
    axes = figures._rank_map({f"model.layers.{layer}.q_proj": 4 for layer in range(depth)})
    assert [tick for tick in axes.get_xticks() if -0.5 <= tick <= depth - 0.5] == list(range(depth))


def test_a_run_of_every_asset_skips_an_adapter_that_servers_cannot_read(project, instance, tmp_path):
    project.recipe(**QUICK, model={"name": str(tiny.save(tmp_path / "experts", "qwen3_moe"))})
    run = materialize(project, instance, "training_set", "lora_adapter", "serving_adapter")
    messages = "\n".join(event.user_message for event in instance.all_logs(run.run_id))
    assert "Skipped: serving_adapter: this adapter is on experts too" in messages
    with pytest.raises(dg.Failure, match="on experts too"):
        materialize(project, instance, "serving_adapter")


@pytest.mark.slow
def test_a_command_that_waits_for_the_gpu_ends_when_the_ui_terminates_it(project):
    project.recipe(**QUICK)
    with chdir(project.path), dg.DagsterInstance.from_config(".") as instance:
        storage = instance.event_log_storage
        other = instance.add_run(dg.DagsterRun("other", status=dg.DagsterRunStatus.STARTED)).run_id
        storage.initialize_concurrency_limit_to_default("gpu")
        assert storage.claim_concurrency_slot("gpu", other, "train").is_claimed

        def terminate():
            (waiting,) = eventually(lambda: storage.get_concurrency_run_ids() - {other}, pause=0.2)
            instance.report_run_canceling(instance.get_run_by_id(waiting))

        threading.Thread(target=terminate, daemon=True).start()
        with pytest.raises(SystemExit, match="130"):
            launch(instance, project.path, {"default": "lora_adapter"}, {})
        assert instance.get_runs(limit=1)[0].status == dg.DagsterRunStatus.CANCELED
