"""A teacher that is another recipe, a folder, or that recipe's GGUF file in real llama-server."""

import json
from functools import partial

import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets_tests import tiny
from lm_assets_tests.exports import vocabularies
from lm_assets_tests.exports.conftest import converter_here  # noqa: F401
from lm_assets_tests.exports.servers import llama_server
from lm_assets_tests.exports.test_gguf import ANSWERS, exported
from lm_assets_tests.serving.lessons import LESSONS
from lm_assets_tests.teacher.taught import FILE, answers, replies, teach

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

QUOTED = [f'"{question}"' for question in ANSWERS]
BRIEFLY = {"adapter": {"init": "default"}, "train": {"steps": 1}}


def test_another_recipe_is_trained_and_then_answers_and_trace_follows_it(project, monkeypatch):
    project.write("data/lessons.jsonl", [{"prompt": own, "completion": ANSWERS[own]} for own in ANSWERS])
    train = {"steps": 40, "batch_size": 2, "learning_rate": 0.01}
    project.recipe("expert", data={"sources": ["data/lessons.jsonl"]}, adapter=None, train=train)
    teach(project, {"recipe": "expert"}, QUOTED, {"max_new_tokens": 20}, **BRIEFLY)
    assert "it sends 2 requests" in project.to_build()[f"teacher_answers[{FILE}]"]
    project.build()
    assert answers(project) == [*ANSWERS.values()]
    assert not project.to_build().keys() - {"merged_model"}

    distill = {"type": "distill", "teacher": {"recipe": "expert"}}
    project.recipe(
        "copy", data={"sources": ["bundled:orders.jsonl"], "limit": 4}, objective=distill, **BRIEFLY
    )
    project.build("copy")
    traced = {
        own["recipe"]: own for own in json.loads(project.command("trace", "data/lessons.jsonl", "--json"))
    }
    assert traced.keys() == {"expert", "default", "copy"}
    for student in ("default", "copy"):
        (teacher,) = traced[student]["teachers"]
        assert (teacher["name"], teacher["model"]) == ("the recipe expert", traced["expert"])

    teach(project, "outputs/expert/trained_model", [*QUOTED, "word " * 300], data={"allow_bad_rows": 0.5})
    assert answers(project) == [*ANSWERS.values()]
    assert "fill the context of 256" in project.removed()[0]["reason"]
    monkeypatch.setattr(LocalBackend, "run", None)
    assert answers(teach(project, "outputs/expert/trained_model", QUOTED[::-1])) == [*ANSWERS.values()][::-1]


def test_a_local_teachers_reasoning_and_tool_calls_are_kept(project, tmp_path):
    project.model = tiny.save(tmp_path / "base", max_position_embeddings=512)
    project.write("data/lessons.jsonl", LESSONS)
    train = {"steps": 70, "batch_size": len(LESSONS), "learning_rate": 0.01}
    project.recipe("expert", adapter=None, data={"template": "chatml"}, train=train)
    project.write("asked.jsonl", [own | {"messages": own["messages"][:1]} for own in LESSONS])
    teach(project, {"recipe": "expert"}, path="asked.jsonl")
    taught = json.loads(json.dumps([own["messages"][1] for own in LESSONS]).replace("call00001", "call00000"))
    assert replies(project) == [*enumerate(taught, 1)]


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_llama_server_gives_the_answers_that_its_model_gives_here(project, tmp_path):
    gguf = exported(project, "llama", vocabularies.pieces("llama")).path / "model.gguf"
    taught = partial(teach, project, path="questions.csv")
    taught({"recipe": "default"}, QUOTED, {"max_new_tokens": 30}, name="here")
    here = replies(project, "here")
    assert [message["content"] for _, message in here] == [*ANSWERS.values()]
    with llama_server(gguf, tmp_path) as ask:
        model = {"url": f"{ask.url}/v1", "name": "tea"}
        taught(model, answers={"max_new_tokens": 1}, name="served")
        assert not replies(project, "served")
        taught(model, answers={"max_new_tokens": 30}, name="served")
        assert replies(project, "served") == here
