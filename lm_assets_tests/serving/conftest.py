import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, run_here
from lm_assets_tests.serving.lessons import LESSONS
from lm_assets_tests.serving.running import serving


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """`default` knows the lessons by heart. `rough` is an adapter that has learned next to nothing."""
    folder = tmp_path_factory.mktemp("serving")
    project = Project(folder / "project", tiny.save(folder / "base", max_position_embeddings=512))
    project.write("data/lessons.jsonl", LESSONS)
    project.write("tickets.csv", "ticket,team\nMy card is lost,cards\nIt is late,post\n")
    train = {"steps": 70, "batch_size": len(LESSONS), "learning_rate": 0.01}
    project.recipe(adapter=None, data={"system": "Be brief.", "template": "chatml"}, train=train)
    source = {"path": "tickets.csv", "columns": {"prompt": "ticket", "completion": "team"}}
    project.recipe("rough", data={"sources": [source]}, adapter={"init": "default"}, train={"steps": 2})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        project.results = {name: project.build(name) for name in ("default", "rough")}
    return project


@pytest.fixture(scope="module")
def rough(trained):
    with serving(trained, "rough") as running:
        yield running


@pytest.fixture(scope="module")
def taught(trained):
    with serving(trained, "default") as running:
        yield running
