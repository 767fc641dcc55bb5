"""What both kinds of `Folder` promise. `test_leases.py` has the fencing, against real storage."""

import pytest

from lm_assets.store.folder import open_folder


@pytest.fixture(params=["local", "storage"])
def reopened(request, tmp_path):
    url = f"memory://{tmp_path.name}/runs/one" if request.param == "storage" else None
    return lambda: open_folder(tmp_path, url, "things")


def stage(folder, name):
    (draft := folder.path / f".{name}").mkdir(parents=True)
    (draft / "data").write_text(name)
    folder.stage(name, draft / "data")
    return draft


def test_json_files_are_listed_replaced_and_removed(reopened):
    folder = reopened()
    assert (folder.names(), folder.read_json("a.json")) == ([], None)
    for name, value in (("b.json", 1), ("a.json", [2]), ("b.json", 3)):
        folder.write_json(name, value)
        assert folder.read_json(name) == value
    assert reopened().names() == ["a.json", "b.json"]
    folder.remove(["a.json", "absent.json"])
    assert (reopened().names(), reopened().read_json("b.json")) == (["b.json"], 3)


def test_a_subfolder_appears_only_once_published_and_goes_unless_retained(reopened):
    folder, offered = reopened(), []
    for name in ("one", "two"):
        folder.publish(name, stage(folder, name), {"of": name}, 1)
    stage(folder, "unfinished")
    assert sorted(reopened().subfolders()) == ["one", "two"]
    folder.retain(lambda names: offered.extend(sorted(names)) or {"two"})
    assert (offered, reopened().subfolders()) == (["one", "two"], ["two"])
    with reopened().open("two") as (index, fetch):
        assert (index, fetch("data").read_text()) == ({"of": "two"}, "two")
    with reopened().open("one") as (index, fetch), pytest.raises(FileNotFoundError):
        assert index is None
        fetch("data").read_text()
    assert not list(folder.path.glob(".*"))
