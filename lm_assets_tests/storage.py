"""A bucket in SeaweedFS, and a proxy before it that plays storage of other kinds."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from s3fs import S3FileSystem

from lm_assets.store.remote import Remote
from lm_assets_tests import services


@contextmanager
def environment(variables):
    with pytest.MonkeyPatch.context() as patched:
        for name, value in variables.items():
            patched.setenv(name, value)
        S3FileSystem.clear_instance_cache()
        try:
            yield
        finally:
            S3FileSystem.clear_instance_cache()


@contextmanager
def bucket(folder):
    """Gives the server, whose `files` hold the bucket `models`."""
    folder.mkdir(exist_ok=True)
    server = services.S3(folder)
    with environment(server.environment):
        try:
            server.start()
            server.files = Remote("s3://models").files
            server.files.mkdir("models")
            yield server
        finally:
            server.stop()


@contextmanager
def proxy(server, meddle=lambda request: None, fetched=lambda path, content: content):
    """Gives its variables. `meddle` may delay a request, change its headers, or give a status and a code.

    A third value names an element around the error.
    `fetched` sees each GET's answer, and gives what is passed on, or None to drop the connection.
    """
    port = server.ports["s3.port"]
    keys = Credentials(server.environment["AWS_ACCESS_KEY_ID"], server.environment["AWS_SECRET_ACCESS_KEY"])

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if refusal := meddle(self):
                text = f"<Error><Code>{refusal[1]}</Code><Message>Not here.</Message></Error>"
                text = f"<{refusal[2]}>{text}</{refusal[2]}>" if refusal[2:] else text
                return self.answer(refusal[0], {"Content-Length": len(text)}, text.encode())
            dropped = ("host", "authorization", "expect")
            headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
            request = AWSRequest(self.command, f"http://127.0.0.1:{port}{self.path}", headers, body)
            S3SigV4Auth(keys, "s3", "us-east-1").add_auth(request)
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                upstream.request(self.command, self.path, body, dict(request.headers))
                given = upstream.getresponse()
                content, headers = given.read(), dict(given.getheaders())
            if headers.pop("Transfer-Encoding", None):
                headers["Content-Length"] = len(content)
            if self.command == "GET" and (content := fetched(self.path, content)) is None:
                self.close_connection = True
                return None
            return self.answer(given.status, headers, content)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

        def answer(self, status, headers, content):
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        def handle(self):
            with suppress(ConnectionError):  # Its client was killed.
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        threading.Thread(target=front.serve_forever, daemon=True).start()
        try:
            yield {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{front.server_port}"}
        finally:
            front.shutdown()
