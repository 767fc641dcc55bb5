import pytest

from lm_assets_tests.agents.vault import save_model
from lm_assets_tests.project import Project


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tool_model"))


@pytest.fixture
def project(tmp_path, tool_model):
    return Project(tmp_path / "project", tool_model)
