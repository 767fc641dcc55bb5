"""The Hub's real client, against a stand-in on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lm_assets.errors import UserError
from lm_assets_tests.training.sampled import GRPO, prompted

TOKEN = "hf_madeUpForThisTest"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer, status = {}, 200
        if "validate-yaml" in self.path:
            pass
        elif hub.refuses or self.headers["Authorization"] != f"Bearer {TOKEN}":
            answer, status = {"error": f"{self.headers['Authorization']} may not write"}, 400
        elif self.path.endswith("/repos/create"):
            asked = json.loads(body)
            hub.repo.setdefault("private", asked.get("private") or asked.get("visibility") == "private")
            answer = {"url": f"{hub.url}/us/model"}
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            lines = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.commits.append({line["path"]: base64.b64decode(line["content"]) for line in lines})
            hub.files |= hub.commits[-1]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            answer = {"commitUrl": f"{hub.url}/us/model/commit/{'c' * 40}", "commitOid": "c" * 40}
        else:
            answer = {"id": "us/model", "siblings": [{"rfilename": name} for name in hub.files]} | hub.repo
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repo, server.commits = f"http://127.0.0.1:{server.server_port}", {}, []
        server.refuses, server.files = False, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hf"}.items():
            monkeypatch.setenv(name, str(value))
        yield server
        server.shutdown()


def test_a_model_whose_recipe_has_gone_is_uploaded_to_the_repository_that_is_set(project, hub, in_process):
    model = project.recipe("mine", adapter={"init": "default"}, train={"steps": 1}).build("mine")
    (project.path / "recipes/mine.yaml").unlink()
    assert "--set hub.repo=OWNER/NAME" in project.command("build", "mine/hub_upload", status=1)
    project.command(
        "build", "mine/hub_upload", "--set", "hub.repo=us/model", "--set", "hub.asset=lora_adapter"
    )
    assert hub.repo == {"private": True}
    assert hub.files["adapter_model.safetensors"] == (model.path / "adapter_model.safetensors").read_bytes()


@pytest.mark.slow
def test_upload_is_private_happens_once_and_leaves_no_token(project, hub, in_process):
    with pytest.raises(UserError, match="has no `hub_upload`"):
        project.recipe().build(asset="hub_upload")
    train = {"keep_checkpoints": 1, "checkpoint_every": 4}
    project.recipe(adapter={"init": "default"}, train=train, hub={"repo": "us/model", "checkpoints": True})
    merged = project.build(asset="merged_model").path
    done = project.materialize("hub_upload")
    project.build(asset="hub_upload")
    (files,) = hub.commits
    assert hub.repo == {"private": True}
    assert files["model.safetensors"] == (merged / "model.safetensors").read_bytes()
    assert {"README.md", "tokenizer.json", "checkpoints/step-00000008/state.json"} <= files.keys()
    assert project.manifest("hub_upload")["metrics"]["commit"] == "c" * 40
    kept = [path.read_bytes() for path in project.path.rglob("*") if path.is_file()]
    assert not any(
        TOKEN.encode() in text for text in [*kept, *files.values(), (done.stdout + done.stderr).encode()]
    )


def test_the_repository_holds_the_last_upload_and_the_users_own_files(project, hub, in_process):
    own = dict.fromkeys(["LICENSE", "model-q4.gguf", "tokenizer_notes.md", "old/model.safetensors"], b"mine")
    hub.files = own | {"model-00001-of-00002.safetensors": b"", "model.safetensors.index.json": b""}
    for count, asset in enumerate(["merged_model", "lora_adapter", "merged_model", "lora_adapter"], 1):
        project.recipe(
            adapter={"init": "default"}, train={"steps": 1}, hub={"repo": "us/model", "asset": asset}
        )
        project.build(asset="hub_upload")
        project.command("gc", "--delete")
        project.build(asset="hub_upload")
        assert len(hub.commits) == count
        assert hub.files == own | hub.commits[-1]
        assert (
            ("adapter_config.json" in hub.files)
            == (asset == "lora_adapter")
            != ("model.safetensors" in hub.files)
        )


def test_public_repository_and_refused_token_are_explained(project, hub, in_process):
    project.recipe(adapter={"init": "default"}, hub={"repo": "us/model", "asset": "lora_adapter"})
    hub.repo["private"] = False
    with pytest.raises(UserError, match="exists and is public"):
        project.build(asset="hub_upload")
    hub.refuses = True
    with pytest.raises(UserError, match="could not be uploaded") as refusal:
        project.build(asset="hub_upload")
    assert TOKEN not in str(refusal.value)
    assert not hub.commits


def test_sampled_answers_are_not_uploaded(project, hub, in_process):
    prompted(project, GRPO, adapter=None, train={"steps": 1}, hub={"repo": "us/model"}).build(
        asset="hub_upload"
    )
    assert "samples.jsonl" in project.manifest("trained_model")["files"]
    assert "model.safetensors" in hub.files and "samples.jsonl" not in hub.files
