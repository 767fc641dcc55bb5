import dagster as dg
import pytest

from lm_assets import api
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]
RATES = {"train.learning_rate": [0.0001, 0.01]}
SLOW, FAST = "lr-lr0.0001", "lr-lr0.01"


def sweep(project, **changes):
    return project.recipe("lr", adapter={"init": "default"}, train={"steps": 3}, sweep=RATES, **changes)


def test_the_sweeps_tag_builds_its_variants_and_one_page_that_compares_them(project):
    definitions = api.definitions(sweep(project).path)
    graph = definitions.resolve_asset_graph()
    keys = dg.AssetSelection.from_string("tag:sweep=lr").resolve(graph)
    assert {key.to_user_string(): graph.get(key).group_name for key in keys} == {
        "lr/sweep": "lr",
        f"{SLOW}/lora_adapter": "lr/lr0_0001",
        f"{FAST}/lora_adapter": "lr/lr0_01",
    }
    run = definitions.resolve_implicit_global_asset_job_def().execute_in_process(asset_selection=list(keys))
    shown = run.get_asset_materialization_events()[-1].materialization.metadata
    slow, fast = (project.manifest("lora_adapter", name) for name in (SLOW, FAST))
    assert fast["metrics"]["val_loss"] < slow["metrics"]["val_loss"]
    assert project.manifest("sweep", "lr")["metrics"]["winner"] == {
        "recipe": FAST,
        "asset": "lora_adapter",
        "fingerprint": fast["fingerprint"],
        "score": fast["metrics"]["val_loss"],
    }
    assert list(shown)[:6] == ["winner", "chosen_by", "score", "table", "all columns", "curves"]
    assert (shown["winner"].value, shown["chosen_by"].value) == (FAST, "val_loss")
    assert [column.name for column in shown["table"].schema.columns][:2] == ["recipe", "val_loss"]
    rows = [(row.data["recipe"], row.data["train.learning_rate"]) for row in shown["table"].records]
    assert rows == [(FAST, "0.01"), (SLOW, "0.0001")]
    assert not (project.path / "outputs/lr/lora_adapter").exists()


def test_the_first_evaluation_chooses_the_winner_in_its_own_direction(project):
    project.write("held.jsonl", ORDERS[:2])
    own = {"source": "held.jsonl", "metric": "scores.py:score", "max_new_tokens": 8}
    winners = []
    for sign in "+-":
        project.write(
            "scores.py", f"def score(messages, answer, row):\n    return {sign}sum(answer.encode())\n"
        )
        winner = sweep(project, evaluation=[own, {}]).build("lr", "sweep").metrics["winner"]
        results = [project.manifest("evaluation", name)["metrics"]["results"] for name in (SLOW, FAST)]
        scores = [next(iter(result["held"]["scores"].values()))["trained"]["value"] for result in results]
        assert winner["score"] == max(scores)
        winners.append(winner["recipe"])
    assert sorted(winners) == [SLOW, FAST]

    metrics = sweep(project, evaluation=[{}, own]).build("lr", "sweep").metrics
    assert (metrics["chosen_by"], metrics["winner"]["recipe"]) == ("validation loss", FAST)


def test_variants_with_other_assets_and_no_score_have_a_table_but_no_winner(project):
    swept = {"adapter": [None, {"init": "default"}]}
    project.recipe("kinds", data={"validation": 0}, train={"steps": 1}, sweep=swept)
    metrics = project.build("kinds", "sweep").metrics
    column = metrics["table"][0].index("asset")
    assert [row[column] for row in metrics["table"][1:]] == ["trained_model", "lora_adapter"]
    assert metrics["winner"] is None
    assert "`data.validation`" in metrics["warning"]


def test_a_variant_may_start_from_the_sweeps_own_model(project):
    swept = {"model": [{"name": str(project.model)}, {"recipe": "again"}]}
    project.recipe("again", adapter=None, sweep=swept)
    project.recipe("child", model={"name": None, "recipe": "again"})
    assert [graph.name for graph in project.graph("child").with_upstream()] == ["again", "child"]
    assert len(project.graph("again").with_upstream()) == 3
    assert len(project.graph("again").node("sweep").needs) == 2
