import os
import sys

os.environ.update(
    CUDA_VISIBLE_DEVICES="",  # These tests hold the CPU to exact figures. `make gpu` runs the GPU's.
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    DAGSTER_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    RAY_USAGE_STATS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
)
os.environ.pop("DAGSTER_HOME", None)

import absl.logging
import pytest
from hypothesis import settings

from lm_assets.backends.local import LocalBackend
from lm_assets.models.loading import offline
from lm_assets.worker.environment import SET_AFTER_FORK
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, run_here

with offline():
    import bitsandbytes  # noqa: F401  On some CPUs, it looks online as it loads.

# rouge-score and TensorBoard bring absl, which would close pytest's stream when Dagster sets up its logging.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

SET_AFTER_FORK.add("PYTEST_CURRENT_TEST")  # So that one template serves every test.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def project(tmp_path, llama):
    return Project(tmp_path / "project", llama)


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(LocalBackend, "run", run_here)
    monkeypatch.setattr(LocalBackend, "warm_up", lambda backend, processes: None)


def pytest_collection_modifyitems(items):
    """Each of two cores starts on half of the list. The longest tests go first, so that none is left over.

    So do those that share a costly fixture, which a core would build again if it took over some of them.
    """
    starts = [("test_ui.py",), ("test_command.py", "test_every_method.py")]
    firsts = [[item for item in items if item.path.name in names] for names in starts]
    rest = [item for item in items if not any(item in group for group in firsts)]
    middle = len(items) // 2 - len(firsts[0])
    items[:] = [*firsts[0], *rest[:middle], *firsts[1], *rest[middle:]]
