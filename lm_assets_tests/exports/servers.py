"""Real llama.cpp and Ollama, on loopback."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil

from lm_assets_tests.project import program
from lm_assets_tests.services import end, free_ports

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def _serving(command, port, ready, log, environment=None):
    """Gives a function that posts JSON to a path."""

    def ask(path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=120) as answer:
            return json.load(answer)

    ask.url = f"http://127.0.0.1:{port}"
    with log.open("w") as file:
        server = psutil.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        for _ in range(2400):
            assert server.poll() is None, log.read_text()
            with suppress(OSError):
                ask(ready)
                break
            time.sleep(0.05)
        yield ask
    finally:
        end(server)


def llama_server(model, folder, *more):
    (port,) = free_ports(1)
    options = f"--host 127.0.0.1 --port {port} --offline --no-webui --jinja --threads 1 --ctx-size 256 -np 1"
    command = [program("llama-server"), "--model", model, *options.split(), *more]
    return _serving(command, port, "/health", folder / "llama.log")


@contextmanager
def ollama_server(home):
    """Gives `ask`, and a function that runs `ollama create` on a Modelfile."""
    ollama, (port,) = program("ollama"), free_ports(1)
    environment = os.environ | {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "2048",
    }

    def create(name, modelfile):
        done = subprocess.run([ollama, "create", name, "-f", modelfile], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr

    with _serving([ollama, "serve"], port, "/api/version", home / "ollama.log", environment) as ask:
        yield ask, create
