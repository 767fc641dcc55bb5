"""The processes that read and tokenize."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from lm_assets.data import corpus, parallel
from lm_assets.data.parallel import cores, ordered_map
from lm_assets.errors import UserError
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.faults import gone

pytestmark = pytest.mark.skipif(cores() == 1, reason="needs two cores")

_KILLED_PARENT = """
import os, time
from lm_assets.data.parallel import processes
print(processes().submit(os.getpid).result(), flush=True)
[task.result() for task in [processes().submit(time.sleep, 600) for _ in range(os.cpu_count())]]
"""


def test_threads_share_one_process_for_each_core():
    def worker_id(_):
        time.sleep(0.05)
        return os.getpid()

    with ThreadPoolExecutor(cores() + 1) as threads:
        seen = threads.map(lambda _: set(ordered_map(worker_id, range(4), True)), range(cores() + 1))
    assert len(set.union(*seen) - {os.getpid()}) in range(1, cores() + 1)


def test_processes_end_with_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", _KILLED_PARENT], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(signal.SIGKILL)
    eventually(lambda: gone(worker), 20, pause=0.1)


def test_killed_process_is_explained_and_the_next_build_works(project, monkeypatch):
    monkeypatch.setattr(parallel, "WORTH_PROCESSES", 0)
    project.write("data/a.jsonl", [{"text": "One row."}])
    project.write("dies.py", "import os\n\ndef rows(row):\n    os.kill(os.getpid(), 9)\n")
    with pytest.raises(UserError, match="was killed"):
        project.recipe(data={"sources": [{"path": "data", "format": "dies.py:rows"}]}).examples()
    assert project.recipe().build(asset="training_set").metrics["train_rows"] == 1


@pytest.mark.parametrize(("files", "whole"), [(2, False), (20, True)])
def test_a_large_file_is_divided_between_processes_unless_it_is_one_of_many(
    project, monkeypatch, files, whole
):
    monkeypatch.setattr(parallel, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(parallel, "cores", lambda: 2)
    divided, real = [], corpus.ordered_map
    monkeypatch.setattr(corpus, "ordered_map", lambda *given: divided.append(given) or real(*given))
    for number in range(files):
        project.write(f"data/{number:02d}.jsonl", [{"text": f"Row {number:02d}."}])
    assert project.recipe().build(asset="training_set").metrics["train_rows"] == files
    assert len(divided) == (0 if whole else files)
