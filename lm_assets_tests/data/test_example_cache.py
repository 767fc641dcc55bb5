import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lm_assets.data.dataset.example_cache import ExampleCache

VALUES = {str(n): random.Random(n).randbytes(200 + 7 * n) for n in range(200)}


def kept(cache):
    found = {key: value for key in VALUES if (value := cache.get(key)) is not None}
    assert found.items() <= VALUES.items()
    return list(found)


def fill(cache, keys=VALUES):
    for key in keys:
        cache.put(key, VALUES[key])
        assert cache.path.stat().st_size <= cache.size


def test_it_keeps_all_that_fits_and_then_the_newest(tmp_path):
    fill(roomy := ExampleCache(tmp_path / "cache", 1_000_000))
    assert kept(roomy) == list(VALUES)
    fill(lowered := ExampleCache(roomy.path, 20_000))
    assert (newest := kept(lowered)) == list(VALUES)[-len(newest) :]
    assert sum(len(VALUES[key]) for key in newest) > 15_000


@pytest.mark.parametrize("size", [0, 100, 400])
def test_a_value_that_does_not_fit_is_not_kept(tmp_path, size):
    fill(cache := ExampleCache(tmp_path / "cache", size), ["100"])
    assert kept(cache) == []


def test_writers_share_one_bound(tmp_path):
    cache = ExampleCache(tmp_path / "cache", 50_000)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda start: fill(cache, list(VALUES)[start::4]), range(4)))
    assert sum(len(VALUES[key]) for key in kept(cache)) > 40_000


@pytest.mark.parametrize("damage", [lambda b: b[::-1], lambda b: b[:9000], lambda b: b"\xff" * len(b)])
def test_damage_only_loses_values(tmp_path, damage):
    fill(cache := ExampleCache(tmp_path / "cache", 50_000))
    cache.path.write_bytes(damage(cache.path.read_bytes()))
    assert len(kept(cache)) < 10
    fill(cache)
    assert len(kept(cache)) > 20


def test_a_disk_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    (cache := ExampleCache(tmp_path / "file" / "cache", 50_000)).put("0", VALUES["0"])
    assert kept(cache) == []
