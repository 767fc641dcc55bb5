"""Datasets by name, through the real clients, from a server on loopback and from a folder."""

import hashlib
import io
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.sources import files_of
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Source

OLD, NEW = "ab" * 20, "cd" * 20
CONFIGS, SPLITS = ("en", "fr"), ("train", "validation", "test")
CARD = """---
configs:
- {config_name: en, data_dir: en, default: true}
- config_name: fr
  data_files:
  - {split: train, path: [fr/train-1.parquet, fr/train-0.parquet]}
  - {split: validation, path: fr/validation-*}
  - {split: test, path: fr/test-*}
---
"""


def parquet(name):
    stored = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([{"question": name, "answer": str(n)} for n in range(2)]), stored)
    return stored.getvalue()


def repository(version):
    names = [f"{config}/{split}-{n}.parquet" for config in CONFIGS for split in SPLITS for n in range(2)]
    return {"README.md": CARD.encode()} | {name: parquet(f"{version} {name}") for name in names}


COMMITS = {OLD: repository("old"), NEW: repository("new")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = unquote(self.path).partition("?")
        action, revision, name = [*path.partition("/datasets/us/set/")[2].split("/", 2), "", ""][:3]
        commit = self.server.refs.get(revision or "main", revision)
        files, error, body = COMMITS.get(commit, {}), None, b""
        if "/datasets/us/set" not in path:
            error = "RepoNotFound"
        elif not files:
            error = "RevisionNotFound"
        elif action == "resolve":
            error, body = (None, files[name]) if name in files else ("EntryNotFound", b"")
            self.server.fetched += [name] * (self.command == "GET" and not error)
        elif action == "tree":
            body = json.dumps(tree(files, name, "recursive=true" in query.lower())).encode()
            error, body = ("EntryNotFound", b"") if body == b"[]" else (None, body)
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "us/set", "sha": commit, "siblings": siblings}).encode()
        self.send_response(404 if error else 200)
        headers = {
            "X-Repo-Commit": commit,
            "ETag": hashlib.sha1(body).hexdigest(),
            "Content-Length": len(body),
        }
        for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def tree(files, folder, recursive):
    entries = [{"type": "directory", "path": config, "oid": "0" * 40} for config in CONFIGS]
    for name, body in files.items():
        entries.append(
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        )
        if name.endswith("0.parquet"):  # Only large files have their SHA-256 listed.
            entries[-1]["lfs"] = {
                "oid": hashlib.sha256(body).hexdigest(),
                "size": len(body),
                "pointerSize": 1,
            }
    inside = [entry for entry in entries if entry["path"].startswith(f"{folder}/".lstrip("/"))]
    return [entry for entry in inside if recursive or entry["path"].rpartition("/")[0] == folder]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """For other processes, since the clients read their address as they are imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refs, server.fetched = {"main": OLD, "v2": NEW}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()


READ = """
import json, sys
from pathlib import Path
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.readers.snapshot import Snapshot
from lm_assets.data.readers.sources import files_of
from lm_assets.data.readers.sources import notices_of
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Source
from lm_assets.store.store import Store

def rows(source):
    for file in files_of(Path.cwd(), source, "data.sources"):
        with Snapshot.take(Store(Path.cwd()), file).opened(Path.cwd()) as own:
            yield from (row for _, row in read_rows(own.path, source, lambda _: None))

found = []
for source in (Source(**keys) for keys in json.loads(sys.argv[1])):
    try:
        found.append([list(rows(source)), notices_of(Path.cwd(), source, "data.sources")])
    except UserError as error:
        found.append(str(error))
print(json.dumps([found, sorted({"datasets", "torch"} & sys.modules.keys())]))
"""
LOAD = f"""
import datasets, json
loaded = [datasets.load_dataset("us/set", config, revision="{OLD}") for config in {CONFIGS}]
print(json.dumps([list(own[split]) for own in loaded for split in {SPLITS}]))
"""


def read(project, *sources):
    """Each source's rows and notices, or its error; and which of the large libraries were imported."""
    return json.loads(project.run("python", "-c", READ, json.dumps(sources)).stdout)


@pytest.mark.slow
def test_every_config_and_split_on_the_hub_has_the_rows_of_load_dataset(project, hub):
    named = [
        {"dataset": "us/set", "config": config, "split": split} for config in CONFIGS for split in SPLITS
    ]
    mistakes = [{"dataset": "us/none"}, {"dataset": "us/set", "revision": "v9"}, named[0] | {"config": "de"}]
    (*found, no_repo, no_revision, no_config), imported = read(project, *named, *mistakes)
    expected = json.loads(project.run("python", "-c", LOAD).stdout)
    assert [rows for rows, _ in found] == expected
    assert len({json.dumps(rows) for rows in expected}) == 6
    assert imported == ["datasets"]
    assert "us/none is no folder here, and cannot be downloaded" in no_repo
    assert "has no revision `v9`" in no_revision
    assert "has no config `de`; name one of en, fr" in no_config


def test_every_config_and_split_of_a_folder_has_the_rows_of_load_dataset(project, tmp_path):
    for name, content in COMMITS[OLD].items():
        project.write(f"set/{name}", content)

    def rows(key="data.sources", **keys):
        files = files_of(project.path, Source(dataset="set", **keys), key)
        return [row for file in files for _, row in read_rows(file.path, file.source, print)]

    def loaded(config, split):
        folder, cache = str(project.path / "set"), str(tmp_path / "cache")
        return list(datasets.load_dataset(folder, config, split=split, cache_dir=cache))

    for config in CONFIGS:
        for split in (*SPLITS, "test+train", "all"):
            assert rows(config=config, split=split) == loaded(config, split)
    usual = {"data.sources": "train", "data.validation": "validation", "data.exclude": "test+validation"}
    for key, split in (usual | {"evaluation": "test"}).items():
        assert rows(key) == loaded(None, split)


@pytest.mark.slow
def test_first_use_pins_the_commit_and_fetches_one_split_and_later_ones_need_no_network(
    project, hub, tmp_path, monkeypatch
):
    sources = [{"dataset": "us/set"}, {"path": f"hf://datasets/us/set@{OLD}"}]
    project.recipe(data={"sources": sources[:1], "validation": 0})
    online = project.run("lm-assets", "inspect", "--json").stdout
    names = ["en/train-0.parquet", "en/train-1.parquet"]
    assert [json.loads(line)["source"] for line in online.splitlines()][::2] == [
        f"hf://datasets/us/set/{name}" for name in names
    ]

    hub.refs["main"] = NEW
    ((pinned, _), (addressed, (notice,)), (moved, _)), _ = read(
        project, *sources, sources[0] | {"revision": "v2"}
    )
    assert [row["question"] for row in pinned[::2]] == [f"old {name}" for name in names]
    assert [row["question"] for row in moved[::2]] == [f"new {name}" for name in names]
    assert addressed == pinned
    assert "en/test-1.parquet (the test split)" in notice
    assert "the others are fr" in notice
    assert set(hub.fetched) == {"README.md", *names}

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    found, imported = read(project, *sources)
    assert ([rows for rows, _ in found], imported) == ([pinned, pinned], [])
    shutil.rmtree(tmp_path / "hub")
    assert project.run("lm-assets", "inspect", "--json").stdout == online


@pytest.mark.slow
def test_a_clone_reads_the_locked_commit_and_an_update_follows_the_hub(project, hub):
    def shown_rows():
        return project.run("lm-assets", "inspect").stdout

    project.recipe(data={"sources": [{"dataset": "us/set"}], "validation": 0})
    project.run("lm-assets", "build", "training_set")
    assert json.loads((project.path / "lm_assets.lock").read_text())["datasets"] == {"us/set@main": OLD}
    hub.refs["main"] = NEW
    shutil.rmtree(project.path / ".lm_assets")
    assert "old en/train" in shown_rows()
    assert f"{NEW}  (was {OLD[:12]})" in project.run("lm-assets", "lock", "--update").stdout
    assert "new en/train" in shown_rows()


@pytest.mark.slow
def test_address_that_was_downloaded_whole_or_by_a_glob_needs_no_network(project, hub, monkeypatch):
    address = f"hf://datasets/us/set@{OLD}"
    ((tests, _), (everything, _)), imported = read(
        project, {"path": f"{address}/*/test*"}, {"path": f"{address}/**"}
    )
    assert (len(tests), len(everything), imported) == (8, 24, [])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    ((again, _), (train, _)), _ = read(project, {"path": f"{address}/*/test*"}, {"path": address})
    assert again == tests
    assert {row["question"] for row in train} == {"old en/train-0.parquet", "old en/train-1.parquet"}


def test_dataset_without_a_commit_is_refused(project):
    with pytest.raises(UserError, match="is not pinned"):
        project.recipe(data={"sources": ["hf://datasets/us/set@main"]}).examples()
