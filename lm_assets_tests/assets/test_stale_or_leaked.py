"""What is hashed is what is used, and a folder that users copy holds none of their rows."""

import json

import pytest

from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, Project

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("when", ["before it is first read", "while the data is built"])
def test_a_model_folder_edited_during_a_build_leaves_no_result_under_the_old_fingerprint(tmp_path, when):
    project, unbroken = (Project(tmp_path / name, "model") for name in ("edited", "unbroken"))
    for own in (project, unbroken):
        tiny.save(own.path / "model", template="{% for m in messages %}{{ m.content }}</s>{% endfor %}")
        own.recipe(train={"steps": 1})
    files = {
        path: path.read_text()
        for path in map(project.path.joinpath, ("model/config.json", "model/chat_template.jinja"))
    }

    def edit(line=""):
        if not line or "packed_shards" in line:
            for path, text in files.items():
                path.write_text(text.replace('"silu"', '"relu"').replace("</s>", "!</s>"))

    node = project.graph().node("lora_adapter")
    if when == "before it is first read":
        edit()
        with pytest.raises(UserError, match="has changed since it was read"):
            project.build_node(node)
    else:
        project.log = type("Editing", (), {"append": staticmethod(edit)})
        project.build_node(node)
        assert "relu" in (project.path / "model/config.json").read_text()
    for path, text in files.items():
        path.write_text(text)
    for asset in ("base_weights", "lora_adapter"):
        ours, theirs = (own.build(asset=asset).manifest["files"] for own in (project, unbroken))
        assert ours | {"README.md": None} == theirs | {"README.md": None}


@pytest.mark.parametrize(
    "objective",
    [{}, {"type": "grpo", "rewards": ["f1"], "generations": 2, "max_new_tokens": 2}],
    ids=["sft", "grpo"],
)
def test_no_file_of_a_model_or_its_exports_quotes_a_row(project, objective):
    rows = [
        {"prompt": f"Zqx{at} {row['prompt']}", "completion": f"Zqx {row['completion']}"}
        for at, row in enumerate(ORDERS[:20])
    ]
    project.write("data/a.jsonl", rows)
    project.recipe(data={"validation": 4}, objective=objective, train={"steps": 1})
    results = [project.build(asset=asset) for asset in ("lora_adapter", "merged_model", "serving_adapter")]
    assert [path.name for own in results for path in own.path.iterdir() if b"Zqx" in path.read_bytes()] == []
    assert "Zqx" in results[0].metrics["held_out"]["prompt"]
    assert "Zqx" in json.dumps(project.build().metrics["sample"])
