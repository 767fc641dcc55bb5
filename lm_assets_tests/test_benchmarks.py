"""How the benchmarks get their data, choose a peer's options, and check that the work was equal."""

import hashlib
import importlib
import json
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, ROOT

ROWS = b'{"question": "Two and two?", "answer": "Four."}\n'


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def download(script, monkeypatch, tmp_path):
    """With one set, `sums`, on a server of our own. Its `bad.jsonl` is not the file that is wanted."""
    module, served = script("download"), tmp_path / "served/owner/name/c0ffee/data"
    served.mkdir(parents=True)
    (served / "train.jsonl").write_bytes(ROWS)
    (served / "bad.jsonl").write_bytes(b"Sign in to use this network.")
    files = {f"data/{name}.jsonl": hashlib.sha256(ROWS).hexdigest() for name in ("train", "bad", "gone")}
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(module, "SERVER", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(module, "SETS", {"sums": module.DataSet("owner/name", "c0ffee", files)})
        yield module
        server.shutdown()


def test_a_missing_file_is_downloaded_and_an_edited_one_is_kept(download, tmp_path, capsys):
    path = download.public_file(tmp_path / "data", "sums/train.jsonl")
    assert (path, path.read_bytes()) == (tmp_path / "data/sums/train.jsonl", ROWS)
    path.write_text("Mine.")
    assert download.public_file(tmp_path / "data", "sums/train.jsonl").read_text() == "Mine."
    assert f"{path} differs from" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["bad.jsonl", "gone.jsonl"])
def test_a_failed_download_leaves_no_file_and_says_where_to_save_it(download, tmp_path, name):
    with pytest.raises(SystemExit, match=f"Save it as {tmp_path}/data/sums/{name}"):
        download.public_file(tmp_path / "data", f"sums/{name}")
    assert list((tmp_path / "data/sums").iterdir()) == []


@pytest.mark.parametrize(
    ("work", "ours", "theirs", "agree"),
    [
        ({"precision": "fp32"}, 2.001, 2.0, True),
        ({"precision": "fp32"}, 2.0, 2.01, False),
        ({"precision": "bf16"}, 2.01, 2.08, True),
        ({"precision": "bf16"}, 2.04, 2.08, False),  # The peer's drift is no excuse for ours.
        ({"precision": "bf16", "rounding": 0.15}, 1.9, 2.08, True),
        ({"precision": "bf16", "rounding": 0.15}, 1.9, 1.0, False),
        ({"precision": "bf16"}, float("nan"), 2.0, False),
    ],
)
def test_each_side_is_judged_by_its_distance_from_fp32(script, work, ours, theirs, agree):
    ours, theirs, exact = ([{"losses": [3.0, last]}] for last in (ours, theirs, 2.0))
    assert script("agreement").judge(work, "losses", ours, theirs, lambda: exact)[0] is agree


@pytest.mark.parametrize(("precision", "other"), [("bf16", 0.1), ("fp32", 0.69)])
def test_a_peer_gets_the_fastest_options_that_do_the_same_work(script, monkeypatch, capsys, precision, other):
    contest = script("contest")

    def turn(work):
        if work["micro_batch"] == 4:
            raise contest.TurnFailed("Out of memory.")
        speed = 100 * work["micro_batch"] + 30 * ("eager" in work) - 5 * ("flat" in work)
        return {"speed": 999, "losses": [other]} if "compile" in work else {"speed": speed, "losses": [0.7]}

    monkeypatch.setattr(contest, "turn", turn)
    trial = {"trainer": "trainer", "lora": True, "precision": precision, "checked": ["losses"]}
    choices = [contest.micro_batches(1, 2, 4), *([{key: True}] for key in ("eager", "flat", "compile"))]
    assert contest.fastest_options(trial, choices) == {"micro_batch": 2, "eager": True}
    printed = capsys.readouterr().out
    assert "micro-batches of 4 | Failed" in printed and "999, but with other losses" in printed


@pytest.mark.slow
def test_both_sides_of_the_dpo_contest_train_every_adapted_layer(script, llama):
    turns = script("turns")
    sides = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [
        {side: list(range(10 + 9 * at, 30 + row + 9 * at)) for at, side in enumerate(sides)}
        for row in range(4)
    ]
    work = {
        "script": "dpo_contender.py",
        "model": str(llama),
        "lora": True,
        "precision": "fp32",
        "rate": 1e-3,
    }
    work |= script("contest").with_warm_up(rows, 2, 2)
    ours, theirs = turns.turn(work | turns.OURS), turns.turn(work | {"trainer": "dpo", "micro_batch": 1})
    for figure in ("losses", "gradient norms"):
        assert ours[figure] == pytest.approx(theirs[figure], rel=1e-3)


@pytest.mark.slow
def test_a_contest_runs_from_a_folder_of_data(tmp_path):
    llama = tiny.save(tmp_path / "llama", max_position_embeddings=512)
    (tmp_path / "gsm8k").mkdir()
    (tmp_path / "gsm8k/train.jsonl").write_text("\n".join(map(json.dumps, ORDERS)))
    options = ["qlora", "--quick", "--uncompiled", "--repeats=1", "--precision=fp32", f"--model={llama}"]
    command = [sys.executable, ROOT / "benchmarks/training.py", tmp_path, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Our speed over the peer's: " in done.stdout and "The losses differ by 0.0" in done.stdout
