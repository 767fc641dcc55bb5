import pytest

from lm_assets_tests.images import vlms
from lm_assets_tests.project import Project


@pytest.fixture(scope="session")
def idefics(tmp_path_factory):
    return vlms.save(tmp_path_factory.mktemp("idefics"), "idefics3")


@pytest.fixture
def project(tmp_path, idefics):
    return Project(tmp_path / "project", idefics)


@pytest.fixture
def full_disk(monkeypatch):
    return lambda: monkeypatch.setattr("lm_assets.assets.data.image_features._SHARE_OF_FREE_DISK", 0)
