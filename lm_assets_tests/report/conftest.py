import shutil

import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets_tests.project import Project, json_lines, run_here
from lm_assets_tests.report.pages import MARKUP, QUICK

LABELS = {"tea": "<b>leaf</b>", "latte": "__proto__", "cocoa": "</script>"}


@pytest.fixture(scope="package")
def labelled(tmp_path_factory, llama):
    """Two models whose texts, labels and file names are markup. Only their store is left."""
    project = Project(tmp_path_factory.mktemp("report") / "my project", llama)
    drinks = [*LABELS] * 20
    rows = [{"text": f"{n} {drink}", "label": LABELS[drink]} for n, drink in enumerate(drinks)]
    marked_up = [{"text": text, "label": LABELS["tea"]} for text in MARKUP]
    project.write("data/<i>.jsonl", [*rows[:36], {"text": f"{MARKUP[1]} tea", "label": LABELS["cocoa"]}])
    project.write("test.jsonl", [*marked_up, *rows[36:]])
    settings = {"output": {"labels": True}, "evaluation": [{"source": "test.jsonl"}], **QUICK}
    project.rows = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        for name, steps in (("brief", 2), ("default", 24)):
            project.recipe(name, **settings | {"train": {"steps": steps, "learning_rate": 0.02}})
            project.rows[name] = json_lines(project.build(name, "evaluation").path / "test.jsonl")
    for folder in ("data", "recipes"):
        shutil.rmtree(project.path / folder)
    (project.path / "test.jsonl").unlink()
    return project
