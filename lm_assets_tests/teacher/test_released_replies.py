"""The replies that 5b652e7 kept. It stored the same whatever a URL's parameters, so any can be added here."""

import json
import re

import pytest

from lm_assets_tests.releases.frozen import models, unpack
from lm_assets_tests.teacher.taught import answers, questions, teach

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def released(tmp_path):
    return unpack("5b652e7_v2", tmp_path)


def give(project, query, name="taught"):
    text = (project.path / "recipes/taught.yaml").read_text()
    project.write(f"recipes/{name}.yaml", re.sub(r'/v1[^"]*', f"/v1?{query}", text))


def requests(project, name):
    entries = json.loads(project.command("plan", name, "--json"))
    return sum(entry.get("requests") or 0 for entry in entries)


def test_the_same_teacher_is_asked_nothing_and_another_deployment_everything(released):
    give(released, "deployment=large&api-version=2024-10-21&key=a")
    trained = models(released)["taught"]
    assert requests(released, "taught") == 0
    assert released.build("taught").fingerprint == trained
    give(released, "deployment=small&api-version=2024-10-21&key=a")
    assert requests(released, "taught") > 0


def test_replies_that_either_of_two_deployments_may_have_given_go_to_neither(released):
    give(released, "deployment=large")
    give(released, "deployment=small", "other")
    assert requests(released, "taught") == requests(released, "other") > 0


def test_replies_to_this_release_stay_with_the_url_that_gave_them(project, server):
    answers(teach(project, server.model, questions(3)))
    teach(project, server.model | {"url": f"{server.model['url']}?deployment=small"})
    assert requests(project, "default") == 3
