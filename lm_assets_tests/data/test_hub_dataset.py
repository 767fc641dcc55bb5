import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lm_assets.errors import UserError

COMMIT = "ab" * 20
FILES = {"data/train.jsonl": b'{"text": "one"}\n{"text": "two"}\n', "data/test.jsonl": b'{"text": "no"}\n'}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "/tree/" in path:
            body = json.dumps(
                [
                    {"type": "file", "path": n, "size": len(b), "oid": f"{len(b):040x}"}
                    for n, b in FILES.items()
                ]
            ).encode()
        elif path.startswith("/api/"):
            body = json.dumps(
                {"id": "us/set", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            ).encode()
        else:
            body = FILES[name]
        self.send_response(200)
        for key, value in {
            "X-Repo-Commit": COMMIT,
            "ETag": f'"{len(body):040x}"',
            "Content-Length": len(body),
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_pinned_dataset_is_read_through_the_real_client_and_then_needs_no_network(
    project, monkeypatch, tmp_path
):
    project.recipe(data={"sources": [f"hf://datasets/us/set@{COMMIT}/data/train*"], "validation": 0})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        online = project.run("lm-assets", "inspect", "--json").stdout
        server.shutdown()
    assert [json.loads(line)["source"] for line in online.splitlines()] == [
        "hf://datasets/us/set/data/train.jsonl"
    ] * 2
    assert project.run("lm-assets", "inspect", "--json").stdout == online


def test_dataset_without_a_commit_is_refused(project):
    with pytest.raises(UserError, match="is not pinned"):
        project.recipe(data={"sources": ["hf://datasets/us/set@main"]}).examples()
