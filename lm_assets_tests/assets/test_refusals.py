import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lm_assets.assets.model import requirements as training_needs
from lm_assets.errors import UserError
from lm_assets.training.loop import Loop


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapter": {"targets": ["qproj"]}}, "`qproj` matches no layer; did you mean `q_proj`"),
        ({"adapter": {"init": "default", "targets": ["lm_head"]}}, "use `adapter.also_train`"),
        ({"adapter": {"ignore": ["nothing"]}}, "adapter.ignore: `nothing` matches no layer"),
        ({"data": {"max_length": 257}}, "257 is beyond the model's context of 256"),
        ({"model": {"name": "./absent"}}, "there is no folder"),
        ({"model": {"name": "recipes"}}, "has no weights"),
        ({"model": {"init": "random", "config": {"hiden_size": 8}}}, "did you mean `hidden_size`"),
        ({"model": {"init": "random", "config": {"model_type": "lama"}}}, "did you mean `llama`"),
        (
            {"model": {"init": "random", "config": {"hidden_size": 63}}},
            "model.config: does not describe a model",
        ),
        ({"data": {"sources": ["absent/*.jsonl"]}}, "matches no data file"),
        (
            {"data": {"sources": [{"path": "bundled:orders.jsonl", "sheet": "A"}]}},
            "`sheet` applies only to xlsx",
        ),
        ({"data": {"format": "metamath"}}, "did you mean `metamathqa`"),
        ({"data": {"validation": 400}}, "there are only 400"),
        ({"train": {"steps": None, "tokens": 10}}, "less than one step"),
    ],
)
def test_recipe_that_cannot_work_fails_before_training(project, in_process, monkeypatch, changes, message):
    monkeypatch.setattr(Loop, "__init__", lambda *_, **__: pytest.fail("Training has begun."))
    with pytest.raises(UserError, match=message):
        project.recipe(**changes).build()


def test_4bit_without_bitsandbytes(project, monkeypatch):
    monkeypatch.setattr(training_needs, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        project.recipe(model={"quantize": "4bit"}).build()
    assert project.log == []


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.parametrize(
    ("name", "message"), [("us/gated", "accept its terms"), ("us/absent", "check the name")]
)
def test_gated_or_missing_model(project, monkeypatch, tmp_path, name, message):
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        error = project.recipe(model={"name": name}).run("lm-assets", "plan", status=1).stderr
        server.shutdown()
    assert error.splitlines()[-1].startswith(f"model.name: {name}")
    assert message in error
