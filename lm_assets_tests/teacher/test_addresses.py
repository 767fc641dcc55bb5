"""Which parts of a server's URL say who the teacher is, and which are secrets that must be nowhere."""

import json
import logging

import pytest

from lm_assets.recipe.loader import variant_names
from lm_assets.recipe.urls import without_secrets
from lm_assets_tests.teacher.taught import FILE, answers, questions, teach

pytestmark = pytest.mark.filterwarnings("ignore")

SECRET = "Zq81vXw0Lm4Tt9Rb"


def at(server, query):
    return server.model | {"url": f"{server.model['url']}?{query}"}


def source(model):
    return [{"path": FILE, "answered_by": model}]


def holding(project, secret):
    """The files and folders that have it in their name or content, apart from the recipes."""
    return [
        path
        for path in project.path.rglob("*")
        if secret in path.name or (path.is_file() and secret.encode() in path.read_bytes())
        if path.parent.name != "recipes"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://me:pw@h/v1?key=a&api-version=2024-10-21", "http://h/v1?api-version=2024-10-21"),
        ("http://h/v1?apiKey=a&access_token=b&sig=c&code=d&subscription-key=e&X-Amz-Date=1", "http://h/v1"),
        ("http://h/v1?t=sk-0123456789&tier=fast&max_tokens=5", "http://h/v1?tier=fast&max_tokens=5"),
        ("http://[::1]:80/a@b?model=Llama31Instruct70B", "http://[::1]:80/a@b?model=Llama31Instruct70B"),
        ("http://me:p/w?@h/v1", "http://h/v1"),
    ],
)
def test_only_secrets_are_taken_out_of_a_url(url, shown):
    assert without_secrets(url) == shown == without_secrets(shown)


@pytest.mark.parametrize("name", ["deployment", "tier"])
def test_another_parameter_is_another_teacher_and_is_not_masked(project, server, name):
    server.reply = lambda question: f"I am {server.requests[-1]['path'].rpartition('=')[2]}."
    for size in ("large", "small"):
        assert answers(teach(project, at(server, f"{name}=model-{size}"), ["Who?"])) == [
            f"I am model-{size}."
        ]


def test_a_new_key_or_another_order_is_the_same_teacher(project, server):
    answers(teach(project, server.model, questions(2)))
    assert len(server.asked()) == 2
    answers(teach(project, at(server, f"key={SECRET}&token=b"), questions(3)))
    assert len(server.asked()) == 1
    answers(teach(project, at(server, "a=1&b=&a=%2B&key=one"), questions(1)))
    assert server.requests[0]["path"] == "/v1/chat/completions?a=1&b=&a=%2B&key=one"
    server.asked()
    answers(teach(project, at(server, "b=&key=two&a=1&a=%2B"), questions(2)))
    assert len(server.asked()) == 1


def test_a_value_that_may_be_a_key_or_a_model_is_another_teacher_and_is_hidden(project, server, caplog):
    caplog.set_level(logging.INFO)
    for value in (SECRET, f"{SECRET}2"):
        answers(teach(project, at(server, f"x={value}"), questions(1)))
        assert len(server.asked()) == 1
    assert "HTTP Request" in caplog.text
    assert SECRET not in caplog.text + str(project.log)
    assert not holding(project, SECRET)


@pytest.mark.slow
def test_a_sweep_over_teachers_leaves_their_keys_nowhere(project, server):
    login = server.model | {"url": server.model["url"].replace("//", f"//{SECRET}:{SECRET}@")}
    models = [at(server, f"key={SECRET}"), at(server, f"deployment=b&key={SECRET}"), login]
    teach(project, server.model, questions(4), adapter={"init": "default"}, train={"steps": 1})

    def sweep(secret):
        swept = {"data.sources": [source({"name": "sage", "url": model["url"]}) for model in models]}
        text = json.dumps({"extends": "default", "data": {"validation": 1}, "sweep": swept})
        project.write("recipes/many.yaml", text.replace(SECRET, secret))
        return variant_names(project.path, "many")

    assert sweep("another") == sweep(SECRET)
    assert len(sweep(SECRET)) == 3
    said = [project.run("lm-assets", "build", "--recipe", "many")]
    said += [project.command(*line.split()) for line in ("status --json", "plan many")]
    assert (project.path / "outputs/many/sweep").exists()
    assert SECRET[-8:] not in str(said)
    assert not holding(project, SECRET[-8:])


def test_a_variant_without_secrets_has_the_name_that_it_always_had(project):
    swept = [source({"url": "http://h/v1?deployment=large&api-version=2024-10-21", "name": "sage"})]
    project.recipe(sweep={"data.sources": swept})
    assert variant_names(project.path, "default") == ["default-version_2024-10-21_sage_a6c58a00"]


@pytest.mark.slow
def test_set_keeps_the_parameters_that_name_the_teacher(project, server):
    teach(project, server.model, questions(2), adapter={"init": "default"}, train={"steps": 1})
    for size in ("large", "small"):
        value = json.dumps(source(at(server, f"deployment={size}&key={SECRET}")))
        project.run("lm-assets", "build", "training_set", "--set", f"data.sources={value}")
    saved = [json.loads(path.read_text()) for path in project.path.glob(".lm_assets/variants/*")]
    assert sorted(variant["values"]["data.sources"][0]["answered_by"]["url"] for variant in saved) == [
        f"{server.model['url']}?deployment={size}" for size in ("large", "small")
    ]
    assert not holding(project, SECRET)


@pytest.mark.parametrize(
    "text",
    [
        "sweep: {objective.teacher: 'URL'}",
        "sweep: {evaluation.judge.url: ['URL']}",
        "evaluation: 'URL'",
        "evaluation: {judge: {url: 'URL', url: 'URL'}}",
    ],
)
def test_an_error_about_a_recipe_quotes_no_key(project, text):
    url = f"http://me:{SECRET}@h/v1?key={SECRET}"
    project.write("recipes/default.yaml", text.replace("URL", url))
    said = project.command("plan", "default", status=1)
    project.recipe()
    for assignment in (f"evaluation={{judge: {{url: '{url}'", url):
        said += project.command("plan", "default", "--set", assignment, status=1)
    assert SECRET not in said
