"""Several project folders on one store in SeaweedFS. Each folder stands for a machine."""

import itertools
import json
import os
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
import wandb

from lm_assets.engine import builder
from lm_assets.engine.node import Kind
from lm_assets.errors import UserError
from lm_assets.store import leases
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.leases import LeaseLost
from lm_assets.store.remote import Remote
from lm_assets.store.shared import SharedStore, open_store
from lm_assets.store.tags import move_tag, tag_history
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.rollouts.sample_log import SampleLog
from lm_assets_tests import services, storage
from lm_assets_tests.backends.processes import workers_of
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.faults import gone
from lm_assets_tests.project import BIN, Project, run_here
from lm_assets_tests.training.test_loop import PLAIN, stop_at

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

RECIPE = {"adapter": PLAIN, "train": {"steps": 12, "checkpoint_every": 4, "keep_checkpoints": 2}}
WEIGHTS = "adapter_model.safetensors"
_STORES = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with storage.bucket(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def url(s3):
    return f"s3://models/{next(_STORES)}"


@pytest.fixture
def machine(tmp_path, llama, url):
    def new(name, seconds=2, **changes):
        project = Project(tmp_path / name, llama).recipe(**RECIPE | changes)
        project.write("lm_assets.yaml", json.dumps({"store": url, "lease_seconds": seconds}))
        return project

    return new


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, llama):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("lm_assets.backends.local.LocalBackend.run", run_here)
        return Project(tmp_path_factory.mktemp("unbroken"), llama).recipe(**RECIPE).build()


@pytest.fixture
def silent(monkeypatch):
    """No holder renews, and a waiter looks only twice."""
    monkeypatch.setattr(leases.Lease, "_renew", lambda self: None)
    monkeypatch.setattr(leases, "_LOOKS", 1)


def same_weights(result, other):
    return (result.path / WEIGHTS).read_bytes() == (other.path / WEIGHTS).read_bytes()


def said(lines, start):
    return [line for line in lines if line.startswith(start)]


def soon(condition):
    return eventually(condition, pause=0.02)


def aside(function, *arguments):
    return ThreadPoolExecutor(1, "aside").submit(function, *arguments)


def objects(url):
    return {
        key: entry["ETag"] for key, entry in Remote(url).listing().items() if not key.startswith("leases")
    }


class Thing(Kind):
    name = "thing"


def thing(folder, url, build, log=print, seconds=60):
    """Builds one small result."""
    folder.mkdir(exist_ok=True)
    store = SharedStore(folder, url, seconds)
    graph = SimpleNamespace(resolved=SimpleNamespace(store=store, name="default"))
    node = Thing().hidden_node(graph, lambda work: build(store, work), {}, {})
    building = builder.Builder(store, log)
    building.ensure([node])
    return building.results[node]


def named(store, work):
    (work.folder / "by").write_text(store.project.name)
    return {}


@contextmanager
def stalled_command(s3, project):
    """`lm-assets build`, with the write that ends its save of step 8 under way until `go` is set."""
    reached, go, log = threading.Event(), threading.Event(), project.path / "log"

    def stall(request):
        if request.command == "PUT" and request.path.endswith("step-00000008/state.json"):
            reached.set()
            go.wait()

    with storage.proxy(s3, stall) as variables, log.open("w") as file:
        options = {"cwd": project.path, "stdout": file, "stderr": file, "env": os.environ | variables}
        command = psutil.Popen([BIN / "lm-assets", "build"], **options)
        try:
            soon(lambda: reached.is_set() or command.poll() is not None)
            assert reached.is_set(), log.read_text()
            yield command, go, log
        finally:
            services.end(command)
            go.set()


def test_second_machine_waits_for_a_live_holder_and_takes_over_from_a_killed_one(s3, url, machine, unbroken):
    first, second = machine("first", seconds=4), machine("second")
    holder = f"{socket.gethostname()}:{first.path}"
    with stalled_command(s3, first) as (command, _, _):
        (row,) = [own for own in json.loads(second.command("status", "--json"))["assets"] if own["step"]]
        assert (row["state"], row["fingerprint"]) == ("running", unbroken.fingerprint)
        assert row["reason"].startswith(f"running on {holder}, at step ")

        before = objects(url)
        second.recipe(**RECIPE | {"data": {"validation": 8}})  # It wants none of the other's training.
        second.command("gc", "--delete", "--abandon", unbroken.fingerprint)
        assert before.items() <= objects(url).items()

        building = aside(second.recipe(**RECIPE).build)
        soon(lambda: said(second.log, f"Waiting for {holder}, which is at work on lora_adapter."))
        services.end(command)
        result = building.result()
        assert said(second.log, f"Nothing has been heard from {holder} for 4 s")
    assert result.metrics["resumed_from_step"] == 4
    assert same_weights(result, unbroken)


def test_frozen_holder_stops_its_worker_on_waking_and_uses_the_other_result(s3, url, machine, unbroken):
    first, second = machine("first"), machine("second")
    with stalled_command(s3, first) as (command, go, log):
        tree, (worker,) = [command, *command.children(recursive=True)], workers_of(command)
        for process in tree:
            process.suspend()
        result = second.build()
        before = objects(url)
        go.set()
        for process in tree:
            process.resume()
        assert command.wait(300) == 0, log.read_text()
        assert gone(worker)
    assert "Another machine has taken over lora_adapter" in log.read_text()
    assert max(map(int, re.findall(r"step (\d+) of 12", log.read_text()))) < 12
    assert result.metrics["resumed_from_step"] == 4
    assert same_weights(result, unbroken)
    assert first.manifest("lora_adapter") == result.manifest
    assert before.items() <= objects(url).items()
    assert "is whole" in second.command("verify")


def test_two_machines_that_start_together_train_once(machine, unbroken):
    both = [machine(name, seconds=12) for name in ("first", "second")]
    both[0].build(asset="training_set")
    results = [building.result() for building in [aside(project.build) for project in both]]
    assert sum(project.built.count("lora_adapter") for project in both) == 1
    assert len(said(both[0].log + both[1].log, "Building lora_adapter")) == 1
    assert results[0].manifest == results[1].manifest
    assert same_weights(results[1], unbroken)


@pytest.mark.parametrize(("least", "leased"), [(builder._WORTH_A_LEASE, False), (1000, True)])
def test_only_a_large_source_file_is_built_under_a_lease(machine, url, monkeypatch, least, leased):
    monkeypatch.setattr(builder, "_WORTH_A_LEASE", least)
    project = machine("first")
    project.build(asset="training_set")
    ((_, fingerprint),) = open_store(project.path).shared("raw_corpus")
    assert bool(Remote(url).listing(f"leases/{fingerprint}")) == leased


@pytest.mark.parametrize("wakes", ["while the other trains", "after the other has ended"])
def test_holder_that_is_frozen_before_any_one_request_harms_nothing(tmp_path, s3, silent, monkeypatch, wakes):
    frozen, go, ended = (threading.Event() for _ in range(3))
    requests, patiently, delete = [], Remote._patiently, Remote.delete

    def count(request):
        if threading.current_thread().name.startswith("aside") and requests:
            requests.append(request)
            if len(requests) == point:
                frozen.set()
                go.wait()

    def freezing(self, *arguments):
        if (caller := sys._getframe(1).f_code.co_name) in ("_writing", "_call"):
            count(caller)
        return patiently(self, *arguments)

    def freezing_deletions(self, keys):  # Their requests are sent from other threads.
        if keys:
            count("delete")
        return delete(self, keys)

    def patient_log(line):
        log.append(line)
        if line.startswith("Waiting for"):  # The successor does not renew either.
            ended.wait()

    def train(store, work):
        name, run = store.project.name, (store.run_folder(work.fingerprint), store.run_url(work.fingerprint))
        if name == "first":
            requests.append("began")
        checkpoints, samples = Checkpoints(*run), SampleLog(*run)
        saved = checkpoints.latest(work.log)
        for step in range(saved[0]["step"] + 1 if saved else 1, 3 if name == "first" else 4):
            samples.add(step, [{"by": name}], [{"segments": []}])
            checkpoints.save(step, {"step": step, "by": name}, {"weights": torch.tensor(step)}, None)
            checkpoints.keep(1 if name == "first" else 3, step)
        if name == "second" and wakes == "while the other trains":
            wake()
        samples.save(work.folder, 3)
        return named(store, work)

    def wake():
        before = objects(url)
        if requests[point - 1] == "delete":  # It was dropping an old checkpoint of its own.
            before = {key: tag for key, tag in before.items() if "checkpoints/step-00000001" not in key}
        go.set()
        soon(lambda: former.done() or said(log, "Waiting for"))
        assert before.items() <= objects(url).items()
        (run,) = {key.partition("/")[0] for key in Remote(url).listing("runs")}
        published = not any("/lease-2/" in key for key in before)  # Then the other had nothing to do.
        newest = {"step": 2, "by": "first"} if published else {"step": 3, "by": "second"}
        assert Checkpoints(tmp_path, f"{url}/runs/{run}").latest(pytest.fail)[0] == newest

    monkeypatch.setattr(Remote, "_patiently", freezing)
    monkeypatch.setattr(Remote, "delete", freezing_deletions)
    for point in itertools.count(2):
        url, log, folder = f"s3://models/{next(_STORES)}", [], tmp_path / str(point)
        folder.mkdir()
        for each in (requests, frozen, go, ended):
            each.clear()
        former = aside(thing, folder / "first", url, train, patient_log, 0.05)
        soon(lambda: frozen.is_set() or former.done())  # noqa: B023
        if not frozen.is_set():
            break
        try:
            result = thing(folder / "second", url, train, seconds=0.05)
            wake()
        finally:
            go.set()
            ended.set()
        assert former.result().manifest == result.manifest
        assert (former.result().path / "by").read_text() == (result.path / "by").read_text()
    assert former.result()
    assert point > 12


def test_live_holder_keeps_its_lease_whatever_the_clocks_say_and_through_an_outage(
    s3, url, tmp_path, monkeypatch
):
    down, renewals, log, go = threading.Event(), [], [], threading.Event()

    def outage(request):
        if down.is_set():
            return 503, "ServiceUnavailable"
        if request.command == "PUT" and "/leases/" in request.path:
            renewals.append(request.path)
        return None

    def renewed(times):
        target = len(renewals) + times
        soon(lambda: len(renewals) >= target)

    def slow(store, work):
        go.wait()
        return named(store, work)

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # boto's own pauses are longer than this short lease.
    with storage.proxy(s3, outage) as variables, storage.environment(variables):
        holding = aside(thing, tmp_path / "first", url, slow, print, 3)
        try:
            renewed(2)
            waiting = aside(thing, tmp_path / "second", url, named, log.append, 1)
            soon(lambda: said(log, "Waiting for"))
            now = time.time
            monkeypatch.setattr(time, "time", lambda: now() + 86400)
            renewed(8)
            monkeypatch.setattr(time, "time", now)
            down.set()
            time.sleep(4)  # The outage outlasts the lease.
            down.clear()
            renewed(8)
        finally:
            go.set()
        assert [(each.result().path / "by").read_text() for each in (holding, waiting)] == ["first"] * 2
    assert len(log) == 1


def test_same_folder_does_not_wait_for_its_dead_holder_whose_job_may_go_on(machine, silent):
    first, second, log = machine("first", seconds=3600), machine("second"), []
    store = open_store(first.path)
    killed = store.lease("f", "thing", log.append)
    killed.__enter__()
    job = Checkpoints(first.path, store.run_url("f"))
    with open_store(first.path).lease("f", "thing", log.append):
        job.save(1, {}, {"weights": torch.ones(1)}, None)
    with open_store(second.path).lease("f", "thing", log.append), pytest.raises(LeaseLost):
        job.save(2, {}, {"weights": torch.ones(1)}, None)
    killed.__exit__(None, None, None)
    assert (log, job.steps()) == ([], [1])


def test_one_of_many_contenders_holds_it_at_a_time(url, tmp_path):
    inside, most, barrier = [], [], threading.Barrier(4)

    def contend(number):
        (folder := tmp_path / str(number)).mkdir()
        store = SharedStore(folder, url, 6)
        barrier.wait()
        with store.lease("f", "thing", lambda line: None):
            inside.append(number)
            store.remote.listing()
            most.append(len(inside))
            inside.remove(number)

    list(ThreadPoolExecutor(4).map(contend, range(4)))
    assert most == [1] * 4


def test_status_goes_by_the_clock_of_storage_and_a_newer_lease_is_refused(machine, url, silent):
    first, second = machine("first", seconds=1), machine("second")
    with open_store(first.path).lease("f", "thing", print, recipe="default", asset="thing"):
        soon(lambda: open_store(second.path).leases.elsewhere("f") is None)
        (key,) = Remote(url).listing("leases")
        Remote(url).write_json(f"leases/{key}", {"format_version": 2})
        assert "written by a newer lm_assets" in second.command("status", status=1)


def test_build_that_starts_during_a_gc_waits_for_it(url, tmp_path):
    log = []
    with SharedStore(tmp_path, url, 12).collecting(print):
        building = aside(thing, tmp_path / "second", url, named, log.append)
        soon(lambda: log)
        assert log == [f"Waiting for {socket.gethostname()}:{tmp_path}, which is at work on `gc`."]
    assert building.result()


def test_late_mending_of_a_damaged_result_leaves_its_replacement_alone(url, tmp_path):
    result, remote = thing(tmp_path, url, named), Remote(url)
    key = f"results/thing/{result.fingerprint}/manifest.json"
    remote.write_json(key, "damaged")
    stale = remote.version(key)
    mended = thing(tmp_path / "second", url, named)
    remote.replace_json(key, stale, result.manifest)
    remote.replace_json(key, stale, None)
    SharedStore(tmp_path, url).withdraw("thing", result.fingerprint, result.manifest)
    assert remote.read_json(key) == mended.manifest != result.manifest


@pytest.mark.parametrize("answer", [(501, "NotImplemented"), (400, "InvalidArgument"), None], ids=str)
def test_storage_that_rejects_or_ignores_conditional_writes_works_and_says_so(s3, url, tmp_path, answer):
    def unconditional(request):
        asked = "If-None-Match" in request.headers or "If-Match" in request.headers
        del request.headers["If-None-Match"], request.headers["If-Match"]
        return answer if asked else None

    log = []
    with storage.proxy(s3, unconditional) as variables, storage.environment(variables):
        result = thing(tmp_path / "first", url, named, log.append)
        assert thing(tmp_path / "second", url, pytest.fail).manifest == result.manifest
        for value in (1, 2):
            SharedStore(tmp_path, url).set_note("pin", {"value": value})
        assert SharedStore(tmp_path, url).note("pin")["value"] == 1
    assert len(said(log, f"{url} rejects or ignores `If-None-Match`")) == 1


def test_two_machines_that_move_a_tag_at_once_both_leave_their_mark(url, tmp_path):
    first, second = (SharedStore(tmp_path / name, url) for name in ("first", "second"))
    one, other = ({"asset": "thing", "fingerprint": name} for name in "ab")

    def overtaken(models):
        if not models:
            move_tag(second, "prod", "tagged", lambda _: [other])
        return [one, *models]

    move_tag(first, "prod", "tagged", overtaken)
    assert [move.models for move in tag_history(second, "prod")] == [[other], [one, other]]


def test_checkpoint_that_was_saved_without_a_lease_resumes_under_a_later_lease(
    machine, url, unbroken, tmp_path
):
    (run,) = unbroken.path.parents[2].glob("runs/*")
    remote, saved = Remote(f"{url}/runs/{run.name}/checkpoints/step-00000008"), {}
    with Checkpoints(run).opened("step-00000008") as (state, files):
        for part, path in files.items():
            remote.upload(path, f"{part}.pt")
            saved[part] = hash_file(path)
    remote.write_json(
        "state.json", {"format_version": 2, "files": saved, "state": state, "hash": hash_value(state)}
    )
    project = machine("first")
    with open_store(project.path).lease(run.name, "thing", print):
        pass
    result = project.build()
    assert result.metrics["resumed_from_step"] == 8
    assert same_weights(result, unbroken)
    assert Checkpoints(tmp_path, f"{url}/runs/{run.name}").steps() == [12, 8]


def test_run_that_moves_to_another_machine_keeps_its_wandb_run(machine, monkeypatch):
    both = [machine(name, tracking={"trackers": ["wandb"]}) for name in ("first", "second")]
    stop_at(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        both[0].build()
    assert not open_store(both[0].path).leases.taken()  # A run that is stopped lets go of its lease.
    assert both[1].build().metrics["resumed_from_step"] == 4
    wandb.teardown()
    first, second = ([path.name for path in own.path.rglob("run-*.wandb")] for own in both)
    assert len(first) == 1
    assert first == second


def test_ray_client_address_is_refused_with_the_way_that_works(machine, url):
    project = machine("first")
    project.write("lm_assets.yaml", json.dumps({"store": url, "ray": {"address": "ray://127.0.0.1:10001"}}))
    with pytest.raises(UserError, match=r"Ray Client .* `ray start --address HEAD:6379 --num-cpus 0"):
        project.build()
