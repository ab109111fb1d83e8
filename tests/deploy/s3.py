"""A real S3 server on loopback, which is rclone's, and a proxy that makes it slow or faulty."""

import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

HOST, KEY, SECRET = "127.0.0.1", "test-key", "test-secret"
ADDRESS = "s3://trial/exchange"


def variables(port, secret=SECRET):
    """Return the environment that leads a client to this port with explicit credentials."""
    return {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": secret, "AWS_ENDPOINT_URL": f"http://{HOST}:{port}"}


def cloud_variables():
    """List the variables through which a developer's own account could get into a test."""
    return [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "SECUREFED_MACHINE"))]


class Server:
    """Serves the folder `root`, whose subfolders are the buckets."""

    def __init__(self, root):
        pytest.importorskip("obstore")
        rclone = shutil.which("rclone")
        if (
            not rclone
            or "auth-key" not in subprocess.run([rclone, "serve", "s3", "-h"], capture_output=True, text=True).stdout
        ):
            pytest.skip("needs rclone 1.65 or later")
        self.folder = root / "trial" / "exchange"
        self.folder.mkdir(parents=True)
        with socket.create_server((HOST, 0)) as listener:
            self.port = listener.getsockname()[1]
        self._command = [rclone, "serve", "s3", root, "--addr", f"{HOST}:{self.port}", "--config", os.devnull]
        self._command += ["--auth-key", f"{KEY},{SECRET}", "--dir-cache-time", "0s", "--no-cleanup"]

    def start(self, *options):
        command = [*self._command, *options]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            with suppress(OSError), socket.create_connection((HOST, self.port)):
                return
            time.sleep(0.05)
        raise AssertionError("rclone did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def proxy(port, before):
    """Yield the port of a proxy. `before(method, path)` may delay a request, or return a status that fails it."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, reply = before(self.command, self.path), [], b""
            if status is None:
                with closing(http.client.HTTPConnection(HOST, port)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    response = server.getresponse()
                    status, headers, reply = response.status, response.getheaders(), response.read()
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("transfer-encoding", "content-length"):
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = do_POST = do_DELETE = forward  # noqa: N815

    with ThreadingHTTPServer((HOST, 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.02]).start()
        try:
            yield listener.server_port
        finally:
            listener.shutdown()
