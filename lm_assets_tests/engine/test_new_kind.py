"""A new asset is one module and one line in a list. The class below is that module."""

import json
from typing import TypedDict

import dagster as dg
import pytest

from lm_assets import api
from lm_assets.assets.kinds import KINDS
from lm_assets.engine.kind import AssetKind, CheckResult


class SizeMetrics(TypedDict):
    bytes: int


class AdapterSize(AssetKind[SizeMetrics]):
    name = "adapter_size"
    description = "The size of the adapter's weights."

    def inputs(self, lineage):
        return ["lora_adapter"] if lineage[0].adapter else None

    def node(self, graph):
        def build(work):
            size = (work.result(graph.node("lora_adapter")).path / "adapter_model.safetensors").stat().st_size
            (work.folder / "size.txt").write_text(str(size))
            return {"bytes": size}

        return self.new_node(graph, build)

    def checks(self, recipe):
        return {"small": "It is under a megabyte."}

    def check_results(self, recipe, metrics):
        yield CheckResult("small", metrics["bytes"] < 1e6)


@pytest.fixture
def listed():
    KINDS.append(AdapterSize())
    yield
    KINDS.pop()


@pytest.mark.filterwarnings("ignore")
def test_it_appears_in_the_plan_dagster_and_the_trace(project, listed, in_process):
    project.recipe(adapter={"init": "default"}).recipe("full", adapter=None)
    assert project.to_build()["adapter_size"] == "never built"
    assert "adapter_size" not in project.to_build("full")

    definitions, key = api.definitions(project.path), dg.AssetKey("adapter_size")
    assert definitions.resolve_asset_graph().get(key).parent_keys == {dg.AssetKey("lora_adapter")}
    run = definitions.resolve_implicit_global_asset_job_def().execute_in_process(asset_selection=[key])
    made, adapter = (api.load(asset, project=project.path) for asset in ("adapter_size", "lora_adapter"))
    event = run.get_asset_materialization_events()[-1].materialization
    assert (event.asset_key, event.tags["dagster/data_version"]) == (key, made.fingerprint)
    assert event.metadata["bytes"].value == adapter.manifest["files"]["adapter_model.safetensors"]["bytes"]
    assert [(check.check_name, check.passed) for check in run.get_asset_check_evaluations()] == [
        ("small", True)
    ]
    assert project.to_build() == {}

    for subject in ("default", "outputs/default/adapter_size", made.fingerprint[:8]):
        (model,) = json.loads(project.command("trace", subject, "--json"))
        assert (model["fingerprint"], model["derived"]) == (
            adapter.fingerprint,
            {"adapter_size": made.fingerprint},
        )
    project.recipe(adapter={"init": "default"}, train={"seed": 1})
    assert project.to_build()["adapter_size"] == "lora_adapter changed"
