"""The Ray section of docs/clusters.md, followed with real servers."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg2
import pytest
from ruamel.yaml import YAML

from lm_assets.errors import UserError
from lm_assets.store.outputs import current_output
from lm_assets.store.shared import open_store
from lm_assets_tests import services
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import BIN, ORDERS, Project, code_blocks, losses
from lm_assets_tests.storage import bucket

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

FILES = {"a.jsonl": ORDERS[:60], "b c.jsonl": ORDERS[60:120]}

# Only a slow file reports progress, and those above are quick.
TASK_THAT_LOGS = """
from pathlib import Path
from lm_assets.recipe.settings import Ray
from lm_assets.backends.backend import FileTask
from lm_assets.backends.ray.file_tasks import build_on_ray
from lm_assets.store.shared import open_store

def build(work):
    work.log("half")
    work.log("all")
    return dict(rows=2)

task = FileTask("thing", dict(asset="thing", fingerprint="f"), build, [], 0, True, 0)
print(build_on_ray(Ray(address={address!r}), open_store(Path.cwd()), task, print).metrics["rows"])
"""


@pytest.fixture
def s3(tmp_path):
    with bucket(tmp_path / "s3") as server:
        for name, rows in FILES.items():
            server.files.pipe(f"models/data/{name}", "\n".join(map(json.dumps, rows)).encode() + b"\n")
        yield server


def test_main_job_on_two_ray_nodes_matches_a_local_run_through_a_kill_and_a_restart(
    project, s3, tmp_path, monkeypatch
):
    blocks = code_blocks("clusters.md", "yaml", "Object storage and Ray")
    settings, changes, storage = (YAML(typ="safe").load(block) for block in blocks)
    start_ray, build = code_blocks("clusters.md", "sh", "Object storage and Ray")
    (port,), train = services.free_ports(1), {"steps": 40, "checkpoint_every": 5, "learning_rate": 1e-3}
    local = Project(tmp_path / "local", project.model)
    for name, rows in FILES.items():
        local.write(f"data/{name}", rows)
    expected = local.recipe(data={"validation": 8}, train=train).build()

    settings["ray"]["address"] = f"{services.RAY_NODES[0]}:{port}"
    project.write("lm_assets.yaml", json.dumps(settings | {"shard_cache_gb": 4e-6}))
    project.write("dagster.yaml", json.dumps(YAML(typ="safe").load(project.path / "dagster.yaml") | storage))
    project.recipe(data=changes["data"] | {"validation": 8}, train=train | changes["train"])

    with services.postgres() as database, services.ray_nodes(tmp_path, start_ray, port) as (nodes, sockets):
        for name, value in (
            services.RAY_ON_LOOPBACK | {"DAGSTER_PG_URL": database, "RAY_TMPDIR": sockets}
        ).items():
            monkeypatch.setenv(name, value)
        log = tmp_path / "log"
        with log.open("w") as file:
            program, *arguments = build.split()
            command = subprocess.Popen(
                [BIN / program, *arguments], cwd=project.path, stdout=file, stderr=file
            )
        try:

            def saved(step):
                assert command.poll() is None, log.read_text()
                return s3.files.exists(
                    f"models/store/runs/{expected.fingerprint}/checkpoints/step-{step:08d}/state.json"
                )

            eventually(lambda: saved(5), 400, pause=0.1)
            workers = [
                [p for p in node.children(recursive=True) if "lm_assets.worker.main" in p.cmdline()]
                for node in nodes
            ]
            assert list(map(len, workers)) == [1, 1]
            workers[1][0].kill()
            eventually(
                lambda: "Resuming after step" in log.read_text() or command.poll() is not None, 200, pause=0.1
            )
            s3.stop()
            assert command.poll() is None, log.read_text()
            s3.start()
            assert command.wait(400) == 0, log.read_text()
        finally:
            command.kill()
        said = project.run(sys.executable, "-c", TASK_THAT_LOGS.format(address=settings["ray"]["address"]))
        assert said.stdout.splitlines()[-3:] == ["half", "all", "2"]
        with psycopg2.connect(database.replace("+psycopg2", "")) as connection, connection.cursor() as cursor:
            cursor.execute("select status from runs")
            assert cursor.fetchall() == [("SUCCESS",)]
            cursor.execute("select count(*) from event_logs where event like '%step 40 of 40, loss%'")
            assert cursor.fetchone()[0] >= 1

    result = current_output(open_store(project.path), "default", "lora_adapter")
    assert "A worker was lost" in log.read_text()
    assert (result.fingerprint, result.metrics["processes"]) == (expected.fingerprint, 2)
    assert result.metrics["resumed_from_step"] >= 5
    assert losses(result)["train"] == pytest.approx(losses(expected)["train"], abs=1e-5)
    assert result.metrics["val_loss"] == pytest.approx(expected.metrics["val_loss"], abs=1e-5)
    # No node keeps records, a shard or the index. Each has fetched examples into a cache of its own.
    kept = {path.name for path in tmp_path.glob("node*/.cache/*/*/.lm_assets/results/*")}
    assert kept == {"base_weights", "svd_checkpoint"}
    caches = [path.stat().st_size for path in tmp_path.glob("node*/.cache/*/*/.lm_assets/example_cache")]
    assert len(caches) == 2 and all(0 < size <= 4000 for size in caches)


def test_two_machines_share_a_store_that_notices_damage_and_keeps_what_each_needs(project, s3, tmp_path):
    other, settings = Project(tmp_path / "other", project.model), {"adapter": {"init": "default"}}
    settings["data"] = {"sources": ["s3://models/data"], "validation": 8}
    first = project.recipe(**settings).build()
    for each in (project, other):
        each.write("lm_assets.yaml", "store: s3://models/store")
    project.build()
    assert project.built == []  # What it had is uploaded.
    assert other.recipe(**settings).build().manifest == first.manifest
    assert other.built == []
    assert (other.path / "outputs/default/lora_adapter/adapter_model.safetensors").exists()

    shard = s3.files.glob("models/store/results/packed_shards/*/*/tokens.arrow")[0]
    s3.files.pipe(shard, s3.files.cat(shard)[::-1])
    second = other.recipe(**settings, train={"seed": 1}).build()
    assert [label.partition("[")[0] for label in other.built] == ["lora_adapter", "packed_shards"]
    (weights,) = s3.files.glob(f"models/store/results/lora_adapter/{second.fingerprint}/*/*.safetensors")
    s3.files.pipe(weights, s3.files.cat(weights)[::-1])
    assert f"{second.fingerprint}/adapter_model.safetensors" in project.command("verify", status=1)
    other.build()
    assert "is whole" in project.command("verify")

    third = other.recipe(**settings, train={"seed": 2}).build()
    before = s3.files.find("models/store/results")
    project.command("gc", "--delete")
    assert s3.files.find("models/store/results") == before
    other.command("gc", "--delete")
    found = [
        open_store(other.path).shared_manifest("lora_adapter", r.fingerprint) for r in (first, second, third)
    ]
    assert found == [first.manifest, None, third.manifest]

    # Of two that publish one fingerprint, both end with the first's files.
    results = []
    for each in (project, other):
        store = open_store(each.path)
        with store.draft("f") as folder:
            (folder / "part").write_text(each.path.name)
            results.append(store.share(store.publish(folder, {"asset": "thing", "fingerprint": "f"})))
    assert [(result.path / "part").read_text() for result in results] == ["project", "project"]

    with ThreadPoolExecutor(8) as threads:  # More than a listing's page.
        list(threads.map(lambda n: s3.files.pipe(f"models/many/{n}.txt", b"x"), range(1010)))
    assert len(project.recipe(data={"sources": ["s3://models/many/*.txt"]}).graph().resolved.sources) == 1010
    with pytest.raises(UserError, match="matches no data file"):
        project.recipe(data={"sources": ["s3://models/data/*.csv"]}).build()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("stor: s3://a/b", "did you mean `store`"),
        ("store: /mnt/a", "s3://BUCKET"),
        ("ray: {address: auto}", "set `store`"),
    ],
)
def test_faulty_settings_are_refused(project, written, message):
    project.recipe().write("lm_assets.yaml", written)
    assert message in project.command("plan", status=1)
