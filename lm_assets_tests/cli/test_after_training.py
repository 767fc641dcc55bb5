"""chat, compare, trace, sweeps and the Python API."""

import io
import json

import dagster as dg
import pytest

from lm_assets import api
from lm_assets.data.dataset.order import Budget
from lm_assets.errors import UserError
from lm_assets.recipe.loader import variant_names
from lm_assets.store.hashing import hash_file
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}


def rows(ranges):
    return {row for first, last in ranges for row in range(first, last + 1)}


def test_trace_tells_old_data_from_new_and_going_back_trains_nothing(project):
    path = project.write("data/a.jsonl", ORDERS[:40])
    project.write("data/b.jsonl", ORDERS[40:50])
    settings = {"adapter": PLAIN, "data": {"validation": 5}, "train": {"steps": 20}}
    old, old_hash = project.recipe(**settings).build(), hash_file(path)
    project.write("data/a.jsonl", ORDERS[100:130])
    new = project.recipe(**settings | {"train": {"steps": 21}}).build()

    for subject in ("default", "data/a.jsonl", str(path)):
        models = json.loads(project.command("trace", subject, "--json"))
        assert [
            (m["fingerprint"], m["state"], m["files"][0]["sha256"], m["files"][0]["now"]) for m in models
        ] == [
            (new.fingerprint, "current", hash_file(path), "unchanged"),
            (old.fingerprint, "earlier", old_hash, "edited"),
        ]
        for model, count in zip(models, (30, 40), strict=True):
            trained, held = (rows(model["files"][0][f"{kind}_rows"]) for kind in ("trained", "validation"))
            assert sorted([*trained, *held]) == list(range(1, count + 1))
    assert "(edited since)" in project.command("trace", old.fingerprint[:8])
    (current,) = json.loads(project.command("trace", "outputs/default/lora_adapter", "--json"))
    assert current["fingerprint"] == new.fingerprint
    assert "No model has seen" in project.command("trace", str(project.write("c.jsonl", ORDERS[:1])))
    assert "is no recipe" in project.command("trace", "nothing", status=1)

    project.write("data/a.jsonl", ORDERS[:40])
    assert project.recipe(**settings).build() == old
    assert project.built == []
    assert api.load("lora_adapter", project=project.path) == old


def test_trace_gives_only_the_rows_that_a_short_run_saw_and_follows_a_chain(project):
    project.write("data/a.jsonl", ORDERS[:40])
    project.write("text.jsonl", [{"text": order["prompt"]} for order in ORDERS[:60]])
    text = {"sources": ["text.jsonl"], "max_length": 32}
    project.recipe("first", adapter=PLAIN, data=text, train={"steps": 1, "batch_size": 2})
    project.recipe(model={"name": None, "recipe": "first"}, adapter=PLAIN, train={"steps": 2}).build()
    (model,) = json.loads(project.command("trace", "default", "--json"))
    budget = Budget(project.graph().recipe.train, 40, 1, 1)
    assert rows(model["files"][0]["trained_rows"]) == {
        i + 1 for step in (1, 2) for i in budget.examples(step)
    }

    owners = [example["row"] for example in project.examples("first") for _ in example["input_ids"]]
    blocks = Budget(project.graph("first").recipe.train, -(-len(owners) // 32), 1, 1).examples(1)
    seen = {row for block in blocks for row in owners[32 * block : 32 * block + 32]}
    assert rows(model["starts_from"]["files"][0]["trained_rows"]) == seen
    assert {m["recipe"] for m in json.loads(project.command("trace", "text.jsonl", "--json"))} == {
        "first",
        "default",
    }


def test_sweep_shares_what_it_can_and_compare_shows_what_differs(project):
    project.recipe("try", sweep={"adapter.rank": [4, 16], "train": {"Learning-Rate": ["1e-3", 0.01]}})
    names = variant_names(project.path, "try")
    assert names == [f"try-rank{rank}-lr{rate}" for rank in (4, 16) for rate in (0.001, 0.01)]
    definitions = api.definitions(project.path)
    tagged = dg.AssetSelection.tag("sweep", "try").resolve(definitions.resolve_asset_graph())
    assert tagged == {dg.AssetKey([name, "lora_adapter"]) for name in names} | {dg.AssetKey(["try", "sweep"])}
    assert len({definitions.resolve_asset_graph().get(key).group_name for key in tagged}) == 5

    results = [project.build(name) for name in names]
    assert sum("known from an earlier run" in line for line in project.log) == 3
    stored = [asset for asset, _ in project.graph("try").store.stored()]
    assert [stored.count(asset) for asset in ("packed_shards", "svd_checkpoint", "lora_adapter")] == [1, 1, 4]

    models = json.loads(project.command("compare", "try", "--json"))
    assert [model["settings"] for model in models] == [
        {"adapter.rank": rank, "train.learning_rate": rate} for rank in (4, 16) for rate in (0.001, 0.01)
    ]
    assert [model["metrics"]["val_loss"] for model in models] == [r.metrics["val_loss"] for r in results]
    assert project.command("compare", *names[:2]).split()[:3] == ["recipe", "train.learning_rate", "val_loss"]
    assert (project.path / "outputs/compare.png").read_bytes().startswith(b"\x89PNG")
    assert "has not been built" in project.command("compare", "default", status=1)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"train.sed": [1]}, "did you mean `train.seed`"),
        ({"train.seed": 1}, "list of values"),
        ({"train.seed": [1, 1]}, "twice"),
        ({"train.seed": list(range(300))}, "the limit is 256"),
    ],
)
def test_faulty_sweep_is_refused(project, sweep, message):
    with pytest.raises(UserError, match=message):
        project.recipe(sweep=sweep).graph()


@pytest.mark.parametrize("adapter", [None, {"init": "default", "also_train": ["lm_head"]}])
def test_chat_answers_as_training_did(project, adapter, monkeypatch):
    assert "has not been built" in project.recipe().command("chat", "--prompt", "Hi", status=1)
    project.write("data/a.jsonl", [{"prompt": order["prompt"], "completion": "GO"} for order in ORDERS[:20]])
    held_out = (
        project.recipe(adapter=adapter, data={"validation": 1}, train={"steps": 30})
        .build()
        .metrics["held_out"]
    )
    asked = held_out["prompt"].split("\n")[1]
    both = project.command("chat", "--base", "--prompt", asked, "--max-tokens", "3")
    assert both.startswith(f"Base: {held_out['before'][:2]}")
    assert both.endswith("\nTrained: GO\n")
    assert both != "Base: GO\nTrained: GO\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{asked}\n\n{asked}\n"))
    assert project.command("chat") == "GO\nGO\n"


def test_assets_join_another_dagster_project(project):
    @dg.asset(deps=["lora_adapter"])
    def report():
        return api.load("lora_adapter", project=project.path).metrics["steps"]

    built = api.build(project=project.recipe(adapter=PLAIN).path)
    theirs = dg.Definitions(assets=[report], executor=dg.multiprocess_executor)
    definitions = dg.Definitions.merge(theirs, api.definitions(project.path))
    selection = {dg.AssetKey("lora_adapter"), dg.AssetKey("report")}
    run = definitions.resolve_implicit_global_asset_job_def().execute_in_process(
        asset_selection=list(selection)
    )
    assert run.output_for_node("report") == built.metrics["steps"] == 8
