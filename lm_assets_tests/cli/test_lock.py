"""`lm_assets.lock`: a clone gets the commits that the project was built with."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from lm_assets_tests import tiny
from lm_assets_tests.project import Project

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """One model, `us/tiny`, whose `main` a test moves."""

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        api = parts[0] == "api"
        revision = (parts[5:6] if api else parts[3:4]) or ["main"]
        commit = self.server.main if revision == ["main"] else revision[0]
        files = {path.name: path.read_bytes() for path in self.server.commits[commit].iterdir()}
        if not api:
            body = files[parts[-1]]
        elif parts[4:5] == ["tree"]:
            entries = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(files[name]),
                    "oid": hashlib.sha1(files[name]).hexdigest(),
                }
                for name in files
            ]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps(
                {"id": "us/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Repo-Commit": commit,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = OLD
        server.commits = {
            OLD: tiny.save(tmp_path / OLD),
            NEW: tiny.save(tmp_path / NEW, initializer_range=0.2),
        }
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def locked(project):
    return json.loads((project.path / "lm_assets.lock").read_text())["models"]


def test_a_clone_builds_the_same_model_after_the_hub_has_moved_and_an_update_follows_it(hub, tmp_path):
    ours, clone = (
        Project(tmp_path / name, "us/tiny").recipe(train={"steps": 1}) for name in ("ours", "clone")
    )
    ours.command("plan")
    assert not (ours.path / "lm_assets.lock").exists()
    model = ours.build()
    assert locked(ours) == {"us/tiny@main": OLD}

    hub.main = NEW
    shutil.rmtree(tmp_path / "cache")
    shutil.copy(ours.path / "lm_assets.lock", clone.path)
    assert clone.build().fingerprint == model.fingerprint
    assert clone.manifest("base_weights")["metrics"]["commit"] == OLD

    assert f"{NEW}  (was {OLD[:12]})" in clone.command("lock", "--update")
    shutil.copy(clone.path / "lm_assets.lock", ours.path)
    assert ours.to_build()["base_weights"] == "the model changed"
    assert ours.build().fingerprint == clone.build().fingerprint != model.fingerprint
    assert "has no `us/other`" in ours.command("lock", "--update", "us/other", status=1)


def test_a_project_from_before_the_lock_file_locks_the_commit_that_it_had_pinned(hub, tmp_path):
    project = Project(tmp_path / "project", "us/tiny").recipe()
    project.build(asset="base_weights")
    hub.main = NEW
    for lock in (lambda: project.build(asset="base_weights"), lambda: project.command("lock")):
        (project.path / "lm_assets.lock").unlink()
        lock()
        assert locked(project) == {"us/tiny@main": OLD}


@pytest.mark.parametrize(
    "text", ["<<<<<<< HEAD\n{}", "[]", '{"models": {"us/tiny@main": "main"}}', '{"models": 1}']
)
def test_a_broken_lock_is_named(hub, tmp_path, text):
    project = Project(tmp_path / "project", "us/tiny").recipe()
    project.write("lm_assets.lock", text)
    assert project.command("plan", status=1).startswith("lm_assets.lock: is not a list of commits")
