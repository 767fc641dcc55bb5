"""Storage that grants less than Amazon S3 does by default, played by a proxy before SeaweedFS."""

import pytest

from lm_assets.store import remote
from lm_assets.store.remote import Remote
from lm_assets_tests import storage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with storage.bucket(tmp_path_factory.mktemp("s3")) as server:
        yield server


def build_twice(project, url):
    """Leaves the first model as garbage. Each run drops checkpoints as it goes."""
    project.write("lm_assets.yaml", f"store: {url}")
    for seed in (0, 1):
        train = {"steps": 3, "seed": seed, "checkpoint_every": 1}
        project.recipe(adapter={"init": "default"}, train=train).build()


def models(s3, url):
    return s3.files.glob(f"{url}/results/lora_adapter/*/manifest.json")


def deletes_many(request):
    return request.command == "POST" and "?delete" in request.path


def without_the_right_to_delete(request):
    if deletes_many(request):  # Amazon answers with a success, which lists each key's error.
        return 200, "AccessDenied", "DeleteResult"
    return (403, "AccessDenied") if request.command == "DELETE" else None


def like_google(request):
    if deletes_many(request):
        return 501, "NotImplemented"
    if any(name.lower().startswith(("x-amz-checksum", "x-amz-sdk-checksum")) for name in request.headers):
        return 403, "SignatureDoesNotMatch"
    del request.headers["If-None-Match"], request.headers["If-Match"]
    return None


def test_without_the_right_to_delete_builds_work_and_gc_fails(s3, project):
    url = "s3://models/kept"
    with storage.proxy(s3, without_the_right_to_delete) as variables, storage.environment(variables):
        build_twice(project, url)
        said = project.command("gc", "--delete", status=1)
    assert "cannot be deleted" in said
    assert "Removed" not in said
    assert len(models(s3, url)) == 2
    project.command("gc", "--delete")
    assert len(models(s3, url)) == 1


def test_a_store_works_on_storage_that_takes_no_checksums_and_deletes_one_at_a_time(s3, project, monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    url, large = "s3://models/google", project.write("large", bytes(110 << 20))
    with storage.proxy(s3, like_google) as variables, storage.environment(variables):
        build_twice(project, url)
        project.command("gc", "--delete")
        project.command("verify")
        Remote(url).upload(large, "in parts")
    assert len(models(s3, url)) == 1
    assert s3.files.size(f"{url}/in parts") == large.stat().st_size
