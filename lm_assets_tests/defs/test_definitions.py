import subprocess
import sys

import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_assets import bare_command
from lm_assets.data.readers.source_file import SourceFile, partition_name
from lm_assets.defs.project import project_definitions
from lm_assets.reports.figures import marked_markdown

NAME = st.text(st.sampled_from("a/.,[]|% 2C\né"), min_size=1, max_size=8)


def test_definitions_load_without_torch(project):
    code = "import sys, lm_assets.definitions; print({'torch', 'transformers'} & sys.modules.keys())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=project.path, text=True).strip() == "set()"
    )


def test_graph_has_an_edge_between_recipes_and_gpu_work_in_the_pool(project):
    project.recipe("pre-train", adapter=None).recipe(model={"name": None, "recipe": "pre-train"})
    definitions = project_definitions(project.path)
    dg.Definitions.validate_loadable(definitions)
    graph = definitions.resolve_asset_graph()
    assert graph.get(dg.AssetKey("base_weights")).parent_keys == {dg.AssetKey(["pre-train", "trained_model"])}
    for key in ("svd_checkpoint", "lora_adapter", ["pre-train", "trained_model"]):
        op = next(
            op
            for op in graph.get(dg.AssetKey(key)).assets_def.node_def.iterate_op_defs()
            if op.name.endswith("_build")
        )
        assert (op.pool, op.tags["lm_assets/gpu"]) == ("gpu", "true")


@given(names=st.sets(NAME, min_size=2, max_size=30))
def test_distinct_names_give_distinct_keys_that_selections_can_hold(names):
    keys = {SourceFile(None, name, None, "train").partition for name in names}
    assert len(keys) == len(names)
    assert not any(reserved in key for key in keys for reserved in ("...", ",", "[", "]", "|", "\n"))


@given(name=NAME | st.sampled_from(["質問.csv", "not utf-8 \udcff.csv", "a%2Cb.csv", "a...b"]))
def test_a_key_gives_its_name_back(name):
    assert partition_name(SourceFile(None, name, None, "train").partition) == name


def test_sample_cannot_break_out_of_its_code_block():
    text = marked_markdown([("```\n![x](y)", False), ("<b>", True)])
    assert text.endswith("````diff\n  ```↵\n  ![x](y)\n+ <b>\n````")


@pytest.mark.parametrize(
    ("flags", "environment"),
    [(["-m", "theirs"], {}), (["-fdefs.py"], {}), ([], {"DAGSTER_MODULE_NAME": "x"})],
)
def test_another_projects_command_is_left_alone(flags, environment):
    before = dict(environment)
    bare_command.apply(["dagster", "asset", "materialize", *flags], environment)
    assert environment == before
