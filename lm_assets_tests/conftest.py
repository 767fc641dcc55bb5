import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    DAGSTER_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    RAY_USAGE_STATS_ENABLED="0",
    AWS_EC2_METADATA_DISABLED="true",
)
os.environ.pop("DAGSTER_HOME", None)

import pytest
from hypothesis import settings

from lm_assets.stages import launch
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, run_here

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
    monkeypatch.setattr(launch, "run_job", run_here)
