import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

# bitsandbytes looks for its kernel only on a CPU with bf16, so the command is told that this is one.
CHAT = """
import ctypes, sys
ctypes.CDLL.has_avx512bf16_cpu = lambda _: True
from lm_assets.cli.main import main
status = main(["chat", "--prompt", "Tea?", "--max-tokens", "2"])
assert hasattr(sys.modules["bitsandbytes.backends.cpu.ops"], "gemm_4bit_forward_kernel")
sys.exit(status)
"""


@pytest.mark.slow
def test_chat_asks_the_hub_for_nothing_and_reports_no_failure(project, in_process, monkeypatch):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    project.recipe(adapter={"init": "default"}, train={"steps": 1}, data={"validation": 0}).build()
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        done = subprocess.run([sys.executable, "-c", CHAT], cwd=project.path, capture_output=True, text=True)
        hub.shutdown()
    assert (done.returncode, done.stderr, asked) == (0, "", []), (done.stderr, asked)
