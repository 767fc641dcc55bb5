"""Stands between a client and S3 storage on loopback, to count what is fetched and to cause faults."""

import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class StorageProxy(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.storage_port, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.fetches = []
        """The path and the body's size of each GET."""
        self.meddle = lambda path, body: body
        """Gives the body that a GET is answered with, or None to drop the connection."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def fetched(self, *assets):
        """The sizes of what came from these assets' files. Their manifests count too."""
        return [size for path, size in self.fetches if any(f"/results/{own}/" in path for own in assets)]


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        storage = HTTPConnection("127.0.0.1", self.server.storage_port)
        storage.request(self.command, self.path, sent, dict(self.headers))
        answer = storage.getresponse()
        body = answer.read()
        storage.close()
        if self.command == "GET":
            self.server.fetches.append((self.path, len(body)))
            if (body := self.server.meddle(self.path, body)) is None:
                self.close_connection = True
                return
        self.send_response_only(answer.status)
        headers = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # A worker may end with requests in flight.
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
