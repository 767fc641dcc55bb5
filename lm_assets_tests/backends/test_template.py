"""Workers that are forks of one template."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from lm_assets.backends import forking
from lm_assets.errors import UserError
from lm_assets_tests.backends.processes import templates_of, workers_of
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.faults import gone
from lm_assets_tests.images import vlms
from lm_assets_tests.project import BIN, Project

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux"),
]

PLAIN = {"init": "default", "dropout": 0.1}
# Each Python process notes each heavy library as it imports it.
WITNESS = """
import os, sys
def note(event, arguments):
    if event == "import" and arguments[0] in ("torch._tensor", "peft.config"):
        with open(os.environ["IMPORTS"], "a") as file:
            print(arguments[0].split(".")[0], sys.orig_argv[-1], file=file)
sys.addaudithook(note)
"""


def hashes(result):
    (weights,) = result.path.glob("*.safetensors")
    return [result.manifest["files"][name]["sha256"] for name in (weights.name, "losses.json")]


def while_training(project, action):
    """Does it once the first checkpoint is there."""

    def act():
        eventually(lambda: list(project.path.glob(".lm_assets/runs/*/checkpoints/step*")), pause=0.01)
        action()

    threading.Thread(target=act, daemon=True).start()


@pytest.mark.parametrize("adapter", [PLAIN, None], ids=["lora", "full"])
def test_fork_after_other_jobs_gives_the_bits_of_a_new_process(project, tmp_path, monkeypatch, adapter):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # A fork would hang if the template had used them.
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # Other tests need the cores.
    project.recipe(adapter=None, train={"seed": 5, "steps": 2}).build()
    templates = templates_of()
    forked = project.recipe(adapter=adapter).build()
    assert templates and templates_of() == templates
    assert not any(template.children() for template in templates)  # Their memory is given back.
    assert not any(template.net_connections("inet") for template in templates)
    monkeypatch.setattr(forking, "_CAN_FORK", False)
    assert hashes(forked) == hashes(Project(tmp_path / "new", project.model).recipe(adapter=adapter).build())


def test_killed_worker_leaves_its_template_and_a_killed_template_its_worker(project):
    project.recipe(adapter=PLAIN, train={"steps": 100_000, "checkpoint_every": 1})
    used = []

    def kill_worker():
        (worker,) = workers_of()
        used.append(worker.parent())
        worker.kill()

    while_training(project, kill_worker)
    with pytest.raises(UserError, match="killed by signal 9"):
        project.build()
    assert used[0] in templates_of()

    def kill_template():
        (worker,) = eventually(workers_of, pause=0.01)
        worker.suspend()
        used.append(worker.parent())
        used[1].kill()
        eventually(lambda: gone(used[1]), pause=0.01)
        worker.resume()

    threading.Thread(target=kill_template, daemon=True).start()
    assert project.recipe(adapter=PLAIN, train={"steps": 20}).build().metrics["steps"] == 20
    assert used[1] == used[0] and gone(used[1])
    before = templates_of()
    project.recipe(adapter=PLAIN).build()
    assert len(set(templates_of()) - set(before)) == 1


def test_job_goes_to_a_new_process_if_the_template_fails(monkeypatch):
    monkeypatch.setattr(forking, "python_module", lambda name: [sys.executable, "-c", "exit(1)"])
    monkeypatch.setattr(forking, "new_process", lambda environment: "new")
    monkeypatch.setattr(forking, "_template_slot", lambda environment, slot=[]: slot)
    assert [forking.fork_process(dict(os.environ)) for _ in range(2)] == ["new", "new"]


def watch_imports(project, monkeypatch):
    imports = project.write("imports", "")
    witness = project.write("witness/sitecustomize.py", WITNESS).parent
    monkeypatch.setenv("IMPORTS", str(imports))
    monkeypatch.setenv("PYTHONPATH", str(witness), prepend=os.pathsep)
    return imports


def test_build_imports_torch_once_and_only_where_a_job_needs_it(project, monkeypatch):
    imports = watch_imports(project, monkeypatch)
    questions = project.write("questions.jsonl", [{"prompt": "One and one?", "completion": "Two"}])
    project.recipe(train={"steps": 2, "precision": "auto"}, evaluation=[{"source": questions.name}])

    project.materialize("training_set")
    assert imports.read_text() == ""
    assert "Scoring the trained model" in project.materialize("evaluation").stdout
    once = ["torch lm_assets.worker.template", "peft lm_assets.worker.template"]
    assert imports.read_text().splitlines() == once
    assert "up to date" in project.materialize("training_set,lora_adapter").stdout
    assert imports.read_text().splitlines() == once


def test_build_with_images_and_an_env_file_starts_one_template(tmp_path, monkeypatch):
    project = Project(tmp_path / "project", vlms.save(tmp_path / "model", "idefics3"))
    project.write("data/a.png", vlms.encoded(vlms.picture(0)))
    project.write("data/rows.jsonl", [{"image": "a.png", "prompt": "What is it?", "completion": "A fig."}])
    project.write(".env", "GROWS=${GROWS}+")  # Applied twice over, it would give another environment.
    project.recipe(adapter=PLAIN, train={"steps": 1})
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # Importing torch here has set it.
    imports = watch_imports(project, monkeypatch)
    for _ in ("builds", "is up to date"):
        project.run("lm-assets", "build")
        assert imports.read_text().count("torch lm_assets.worker.template") == 1


def test_template_starts_before_the_data_is_built_and_ends_with_a_killed_command(project):
    project.recipe()
    graph = project.graph()
    arguments = [BIN / "dagster", "asset", "materialize", "--select", "training_set,lora_adapter"]
    with graph.store.lock(graph.node("training_set").fingerprint):
        command = psutil.Popen(arguments, cwd=project.path, stdout=subprocess.DEVNULL)
        try:
            (template,) = eventually(lambda: templates_of(command), 90, pause=0.05)
        finally:
            command.send_signal(signal.SIGKILL)
            command.wait()
    eventually(lambda: gone(template), 30, pause=0.05)
