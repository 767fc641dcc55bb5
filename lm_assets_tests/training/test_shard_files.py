"""Checkpoints of format 3, against an unbroken run."""

import errno
import json
import os
import pickle
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from lm_assets.errors import UserError
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import rows_of
from lm_assets.store.hashing import hash_file
from lm_assets.training.checkpoint import checkpoints, shard_files
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.checkpoint.run_state import RunState
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import segments
from lm_assets_tests.storage import bucket
from lm_assets_tests.training.forked import CPU, loop_of, together

EXAMPLES = [[segment] for segment in segments(*[(20 + n, 10) for n in range(16)])]
SETTINGS = {"keep_checkpoints": "all", "keep_best": True, "validate_every": 2}


def new_loop(group, folder, sharded=True, **settings):
    return loop_of(tiny.model("qwen2"), group, folder, EXAMPLES, sharded, **SETTINGS | settings)


def tensors(loop):
    moments = {name: loop.optimizer.state[held] for name, held in loop.parameters.local.items()}
    weights = {name: held.detach() for name, held in loop.parameters.local.items()}
    return {"weights": weights, "best": loop.parameters.best, "moments": moments}


def resume(loop):
    """Gives the files that it read, and what it logged."""
    log = []
    with patch.object(checkpoints, "hash_file", wraps=hash_file) as checked:
        state, parts = loop.checkpoints.latest(log.append, loop.group, loop.network.sharded)
    loop.state = RunState(**state)
    loop.restore(parts)
    return sorted(call.args[0].name for call in checked.call_args_list), log


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its folder, and each of its two processes' tensors at the end."""

    def work(group):
        (loop := new_loop(group, folder)).run()
        return tensors(loop)

    folder = tmp_path_factory.mktemp("unbroken")
    return folder, together(2, work)


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "run")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_damage_that_one_process_sees_sends_all_back_and_they_end_bit_for_bit(unbroken, run):
    path = run / "checkpoints/step-00000004/optimizer.1-of-2.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")

    def work(group):
        _, log = resume(loop := new_loop(group, run))
        step = loop.state.step
        loop.run()
        return step, log, tensors(loop)

    for (step, log, found), expected in zip(together(2, work), unbroken[1], strict=True):
        assert (step, log) == (2, ["Passing over the damaged checkpoint step-00000004."])
        assert_equal(found, expected)


@pytest.mark.parametrize(
    ("size", "sharded", "savers"),
    [(2, True, ["0", "1"]), (3, True, ["0", "01", "1"]), (2, False, ["01", "01"])],
    ids=["the same", "three", "unsharded"],
)
def test_a_process_reads_only_the_files_that_hold_its_rows(unbroken, run, size, sharded, savers):
    # What a killed run of more processes leaves in a draft is published with it.
    (run / "checkpoints/step-00000004/weights.3-of-4.safetensors").write_text("half written")

    def work(group):
        read, _ = resume(loop := new_loop(group, run, sharded))
        return read, tensors(loop)

    def own(rank, first, second, name=""):
        if isinstance(first, dict):
            return {k: own(rank, first[k], second[k], k if "." in k else name) for k in first}
        if not first.ndim or name == "model.norm.weight":
            return first
        return rows_of(torch.cat([first, second]), *(rank, size) if sharded else (0, 1))

    for rank, (read, found) in enumerate(together(size, work)):
        kinds = "best_weights", "optimizer", "weights"
        expected = [f"{kind}.{saver}-of-2.safetensors" for kind in kinds for saver in savers[rank]]
        assert [name for name in read if name.endswith("safetensors")] == expected
        assert_equal(found, own(rank, *unbroken[1]))


@pytest.mark.slow
def test_nodes_that_share_no_disk_save_to_storage_and_each_fetches_its_own_rows(unbroken, tmp_path):
    def work(group):
        first, second = (
            new_loop(group, tmp_path / f"{node}-{group.process_rank}", url="s3://models/runs/one")
            for node in ("first", "second")
        )
        first.run()
        group.all_gather(None)  # The main process is the last to write.
        return resume(second)[0], tensors(second)

    with bucket(tmp_path / "s3"):
        for rank, (read, found) in enumerate(together(2, work)):
            assert {name.split(".")[1] for name in read} == {"pt", f"{rank}-of-2"}
            assert_equal(found, unbroken[1][rank])


def test_nothing_is_unpickled_but_by_torch_s_loader_of_weights(run, monkeypatch):
    folder = run / "checkpoints/step-00000004"
    saved = json.loads((folder / "state.json").read_text())
    assert saved["format_version"] == 3
    assert {path.suffix for path in folder.iterdir()} == {".json", ".pt", ".safetensors"}
    assert load_file(folder / "weights.1-of-2.safetensors")["lm_head.weight"].shape == (256, 64)
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    assert Checkpoints(run).latest(pytest.fail)[0]["losses"] == saved["state"]["losses"]

    torch.save({"call": os.getcwd}, folder / "weights.pt")
    saved["files"]["weights"] = hash_file(folder / "weights.pt")
    (folder / "state.json").write_text(json.dumps(saved))
    with pytest.raises(pickle.UnpicklingError):
        Checkpoints(run).latest(pytest.fail)


@pytest.mark.filterwarnings("ignore")
def test_torch_s_distributed_checkpoint_reads_the_shards(unbroken, run, tmp_path):
    (tmp_path / "weights").mkdir()
    for path in run.glob("checkpoints/step-00000004/weights.*.safetensors"):
        shutil.copy(path, tmp_path / "weights")
    expected = {"lm_head.weight": torch.cat([part["weights"]["lm_head.weight"] for part in unbroken[1]])}
    loaded = {"lm_head.weight": torch.zeros(512, 64)}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "weights")), no_dist=True)
    assert_equal(loaded, expected)


def test_fewer_rows_than_processes_are_saved_and_loaded(tmp_path):
    whole, files = torch.arange(6.0).view(2, 3), {}
    for rank in range(3):
        own = {"weights": {"small": shard_files.Shard(rows_of(whole, rank, 3), whole.shape)}}
        files |= shard_files.split(own, (rank, 3))
    Checkpoints(tmp_path).save(1, {}, files, None)
    for size in (1, 4):
        for rank in range(size):
            with patch.object(ProcessGroup, "all_gather", lambda _, value: [value]):
                _, (found,) = Checkpoints(tmp_path).latest(pytest.fail, ProcessGroup(CPU, rank, size), True)
            assert_equal(found["weights"]["small"], rows_of(whole, rank, size))


def test_a_full_disk_is_reported_and_keeps_the_earlier_checkpoints(run, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    files = shard_files.split({"weights": {"w": shard_files.Shard(torch.ones(2), torch.Size([4]))}}, (1, 2))
    with pytest.raises(UserError, match=r"Step 6 could not be saved \(No space left"):
        Checkpoints(run).save(6, {}, files, None)
    assert sorted(os.listdir(run / "checkpoints")) == ["step-00000002", "step-00000004"]


def test_processes_that_see_different_checkpoints_stop(run, tmp_path):
    def work(group):
        with pytest.raises(UserError, match="find different checkpoints"):
            Checkpoints(tmp_path if group.process_rank else run).latest(pytest.fail, group, True)

    together(2, work)
