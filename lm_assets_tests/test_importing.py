"""Source files are built in threads, which load libraries as they need them."""

import ast
import multiprocessing
import threading

import pytest

from lm_assets.data.parallel import cores
from lm_assets.importing import IMPORT_LOCK
from lm_assets_tests.images import vlms
from lm_assets_tests.project import ORDERS, ROOT, Project

# A format that holds its file back until the other file's thread is inside the import of transformers.
_LATE_FORMAT = """
import sys, threading, time

def rows(row):
    if threading.current_thread() is threading.main_thread():
        return row
    deadline = time.monotonic() + 120
    while "transformers" not in sys.modules:
        assert time.monotonic() < deadline, "no other thread imports transformers"
        time.sleep(0.001)
    {statement}
    return row
"""


@pytest.mark.slow
@pytest.mark.skipif(cores() == 1, reason="needs two cores")
@pytest.mark.parametrize("importer", ["the tokenizer for images", "the user's format"])
def test_a_file_is_built_while_another_thread_imports_transformers(tmp_path, importer):
    project = Project(tmp_path / "project", vlms.save(tmp_path / "model", "idefics3"))
    project.write("data/text.jsonl", ORDERS[:2])
    if importer == "the user's format":
        project.write("data/late.jsonl", ORDERS[2:3])
        project.write("late.py", _LATE_FORMAT.format(statement="from transformers import AutoTokenizer"))
    else:
        project.write("data/0.png", vlms.encoded(vlms.picture(0)))
        project.write("data/late.jsonl", [{"image": "0.png", "prompt": "What?", "completion": "Noise."}])
        project.write("late.py", _LATE_FORMAT.format(statement=""))
    sources = ["data/text.jsonl", {"path": "data/late.jsonl", "format": "late.py:rows"}]
    project.recipe(data={"sources": sources}).run("lm-assets", "build", "default/training_set")
    assert project.manifest("training_set")["metrics"]["train_rows"] == 3


def test_the_data_package_holds_the_lock_for_each_import_that_is_not_at_the_top_of_a_file():
    def unlocked(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            return [node.lineno] if node.col_offset else []
        if isinstance(node, ast.With) and "IMPORT_LOCK" in [ast.unparse(item) for item in node.items]:
            return []
        return [line for child in ast.iter_child_nodes(node) for line in unlocked(child)]

    assert unlocked(ast.parse("def read():\n    import pypdf\n")) == [2]
    files = (ROOT / "lm_assets/data").rglob("*.py")
    assert [f"{file}:{line}" for file in files for line in unlocked(ast.parse(file.read_text()))] == []


def test_a_process_that_a_reward_forks_during_another_threads_import_can_import():
    def importing():
        with IMPORT_LOCK:
            started.set()
            threading.Event().wait(0.2)

    started = threading.Event()
    threading.Thread(target=importing).start()
    started.wait()
    child = multiprocessing.get_context("fork").Process(target=IMPORT_LOCK.acquire, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
