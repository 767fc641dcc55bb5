import json

import pytest

from lm_assets.errors import UserError
from lm_assets.store.outputs import output_path, set_output
from lm_assets.store.store import Store

IDENTITY = {"asset": "thing", "fingerprint": "f"}


def publish(store):
    with store.draft("f") as folder:
        (folder / "part").write_text("whole")
        assert store.find("thing", "f") is None
        return store.publish(folder, IDENTITY)


def test_failed_build_leaves_nothing_to_find(tmp_path):
    store = Store(tmp_path)
    with pytest.raises(ZeroDivisionError), store.draft("f") as folder:
        (folder / "part").write_text(str(1 / 0))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert publish(store) == store.find("thing", "f")


def test_output_that_a_user_replaced_is_kept(tmp_path):
    store = Store(tmp_path)
    output_path(store, "r", "thing").mkdir(parents=True)
    (output_path(store, "r", "thing") / "notes").write_text("mine")
    set_output(store, "r", publish(store))
    assert (output_path(store, "r", "thing") / "part").read_text() == "whole"
    assert [path.read_text() for path in tmp_path.glob("outputs/r/thing.kept-*/notes")] == ["mine"]


def test_result_of_a_newer_format_is_refused_and_not_replaced(tmp_path):
    result = publish(Store(tmp_path))
    (result.path / "manifest.json").write_text(json.dumps(result.manifest | {"format_version": 2}))
    with pytest.raises(UserError, match="newer lm_assets"):
        Store(tmp_path).find("thing", "f")
