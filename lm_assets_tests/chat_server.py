"""An OpenAI-compatible server on loopback, whose replies a test writes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Response(NamedTuple):
    body: object
    status: int = 200
    headers: tuple = ()
    missing_bytes: int = 0
    """The connection closes so much short of the length that it gave."""


def completion(content, finish="stop", tokens=3, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}}
    usage = {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}
    return Response({"choices": [choice | {"finish_reason": finish}], "usage": usage})


def failure(status, message="It went wrong.", **headers):
    return Response({"error": {"message": message}}, status, tuple(headers.items()))


class ChatServer:
    """`reply` is given the last message's text, and gives a `Response`, a text, or None to hang up.

    `check` is given the whole request first, and any `Response` that it gives is sent instead.
    """

    def __init__(self, reply):
        self.reply, self.port, self.requests = reply, 0, []
        self.check = lambda request: None
        self.busy = self.most_at_once = 0
        self._lock = threading.Lock()

    @property
    def model(self):
        return {"url": f"http://127.0.0.1:{self.port}/v1", "name": "sage"}

    def asked(self):
        """What was asked since the last call, in order."""
        requests, self.requests = self.requests, []
        return sorted(request["messages"][-1]["content"] for request in requests)

    def __enter__(self):
        """Entered again, it comes back on the same port."""
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if response := owner._respond(body | {"path": self.path, "headers": self.headers}):
                    content = response.body
                    content = content if isinstance(content, bytes) else json.dumps(content).encode()
                    self.send_response(response.status)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(content)))
                    for name, value in response.headers:
                        self.send_header(name.replace("_", "-"), value)
                    self.end_headers()
                    self.wfile.write(content[: len(content) - response.missing_bytes])

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

            def handle_error(self, *_):  # A client that has timed out is gone.
                pass

        self._server = Server(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.socket.close()

    def _respond(self, request):
        with self._lock:
            self.requests.append(request)
            self.busy += 1
            self.most_at_once = max(self.most_at_once, self.busy)
        try:
            response = self.check(request) or self.reply(request["messages"][-1]["content"])
        finally:
            with self._lock:
                self.busy -= 1
        return completion(response) if isinstance(response, str) else response
