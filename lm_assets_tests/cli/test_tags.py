import json
import shutil
import threading

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lm_assets import api
from lm_assets.errors import UserError
from lm_assets.registry import loading as current_model
from lm_assets.registry import tagging
from lm_assets.registry.references import find_model
from lm_assets.store import tags
from lm_assets.store.shared import open_store
from lm_assets_tests.project import ORDERS, Project

pytestmark = pytest.mark.usefixtures("in_process")


def train(project, steps, **changes):
    project.write("data/a.jsonl", ORDERS[steps : steps + 8])
    return project.recipe(train={"steps": steps}, adapter={"init": "default"}, **changes).build()


def linked(project, name="prod"):
    return json.loads((project.path / "outputs/tags" / name / "manifest.json").read_text())["fingerprint"]


@pytest.mark.slow
def test_a_tag_is_promoted_kept_and_rolled_back_after_its_recipe_has_gone(project, monkeypatch):
    monkeypatch.setattr(tags, "ROLLBACKS", 1)
    models = []
    for steps in (1, 2, 3):
        models.append(train(project, steps))
        if steps == 2:
            merged = project.build(asset="merged_model")
        assert "outputs/tags/prod" in project.command("tag", "default", "prod")
        assert linked(project) == models[-1].fingerprint
    oldest, good, bad = models
    project.command("tag", "default", "prod")  # No move, as the history shows below.
    assert project.command("plan", "prod") == project.command("plan")
    shutil.rmtree(project.path / "outputs/default")
    (project.path / "recipes/default.yaml").unlink()
    project.command("gc", "--delete")
    assert [model.path.exists() for model in models] == [False, True, True]

    project.command("tag", "--rollback", "prod")
    assert linked(project) == good.fingerprint
    assert "no earlier model" in project.command("tag", "--rollback", "prod", status=1)
    assert api.load("merged_model", "prod", project.path) == merged
    assert api.load("lora_adapter", good.fingerprint[:6].upper(), project.path) == good
    (traced,) = json.loads(project.command("trace", "prod", "--json"))
    assert (traced["fingerprint"], traced["files"][0]["trained_rows"]) == (good.fingerprint, [[1, 8]])
    plain = AutoModelForCausalLM.from_pretrained(project.model, dtype=torch.float32)
    plain, ids = PeftModel.from_pretrained(plain, project.path / "outputs/tags/prod"), torch.arange(9)[None]
    torch.testing.assert_close(api.load_model("prod", project.path)[0](ids).logits, plain(ids).logits)
    asked = ("--prompt", "Hi", "--max-tokens", "3")
    assert project.command("chat", "prod", *asked) == project.command("chat", good.fingerprint[:8], *asked)

    project.command("tag", "--remove", "prod")
    history = json.loads(project.command("tag", "--history", "prod", "--json"))
    assert [(move["action"], move["fingerprint"]) for move in history] == [
        *(("set", model.fingerprint) for model in (oldest, good, bad)),
        ("rollback", good.fingerprint),
        ("remove", None),
    ]
    project.command("gc", "--delete")
    assert not [*project.path.glob("outputs/tags/*"), *project.path.glob(".lm_assets/results/lora_adapter/*")]


def test_bad_names_and_refs_are_refused_with_the_candidates(project):
    first = train(project, 1)
    project.command("tag", "default", "prod")
    names = ("../up", "a/b", "", "..", "a b", "x" * 65, "Default", "PROD", "abcdef", "a.yaml", "lora_adapter")
    for name in names:
        assert "cannot be a tag" in project.command("tag", "default", name, status=1)
    assert [path.name for path in project.path.glob("outputs/tags/*")] == ["prod"]
    assert "a model: default. Tags: prod." in project.command("tag", "prdo", "new", status=1)
    assert "The tags are: prod" in project.command("tag", "--remove", "prdo", status=1)
    assert "Give a model and a name" in project.command("tag", "default", status=1)

    twin = first.fingerprint[:8] + "0" * 24
    first.path.with_name(twin).mkdir()
    with pytest.raises(UserError, match="could be") as error:
        find_model(open_store(project.path), twin[:8])
    assert twin in str(error.value) and first.fingerprint in str(error.value)

    second = project.recipe("prod", train={"steps": 2}).recipe("tags").build("prod")
    message = project.command("trace", "prod", status=1)
    assert (
        f"recipe `prod` ({second.fingerprint[:12]}) or the tag `prod` ({first.fingerprint[:12]})" in message
    )
    project.recipe("tags", train={"steps": 2}).build("tags")
    assert find_model(open_store(project.path), "tags") == second
    assert linked(project) == first.fingerprint


def test_a_reader_always_finds_a_model_while_the_tag_moves(project):
    models, store = [train(project, 1), train(project, 2)], open_store(project.path)
    tagging.promote(store, "prod", models[0])
    mover = threading.Thread(target=lambda: [tagging.promote(store, "prod", own) for own in models * 10])
    mover.start()
    seen = {linked(project)}
    while mover.is_alive():
        seen |= {linked(project), find_model(open_store(project.path), "prod").fingerprint}
    assert seen <= {model.fingerprint for model in models}
    assert (len(tags.tag_history(store, "prod")), linked(project)) == (20, models[1].fingerprint)


@pytest.fixture
def teammate(project, tmp_path):
    """Both have the same store, in fsspec's object storage in memory."""
    other = Project(tmp_path / "other", project.model)
    for own in (project, other):
        own.write("lm_assets.yaml", f"store: memory://{tmp_path.name}")
    return other


def test_a_team_shares_its_tags_and_no_gc_takes_their_models(project, teammate):
    old = train(project, 1)
    teammate.command("tag", old.fingerprint[:8], "prod")
    new = train(project, 2)

    def meanwhile(before):
        if len(before) == 1:
            teammate.command("tag", new.fingerprint, "prod")
        return [before[-1], *before]

    tags.move_tag(open_store(project.path), "prod", "set", meanwhile)
    (entry,) = json.loads(teammate.command("tag", "--json"))
    assert (entry["fingerprint"], entry["earlier"][0], entry["path"]) == (
        old.fingerprint,
        new.fingerprint,
        None,
    )
    teammate.command("tag", "prod", "prod")
    assert linked(teammate) == old.fingerprint

    for own in (project, teammate):
        for folder in (".lm_assets", "outputs"):
            shutil.rmtree(own.path / folder)
        own.command("gc", "--delete")
    assert isinstance(api.load_model("prod", teammate.path)[0], PeftModel)


def test_a_model_s_code_is_trusted_only_where_it_was_built_with_trust(project, teammate, monkeypatch):
    folder = shutil.copytree(project.model, project.path / "base")
    (folder / "modeling_own.py").write_text("")
    models = [train(project, 1, model={"name": "base", "trust_remote_code": on}) for on in (False, True)]
    (project.path / "recipes/default.yaml").unlink()
    given = []
    monkeypatch.setattr(
        current_model,
        "load_result",
        lambda *own: given.append(own[2].trust_remote_code) or torch.nn.Identity(),
    )
    for own in (project, teammate):
        for model in models:
            api.load_model(model.fingerprint, own.path)
    assert given == [False, True, False, False]
