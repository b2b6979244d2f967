"""Servers that the tests start for themselves, on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pytest


def free_ports(count):
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [server.getsockname()[1] for server in servers]
    for server in servers:
        server.close()
    return ports


def until(condition, seconds=300):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)
    return value


@contextmanager
def minio(folder):
    if not (program := shutil.which("minio") or shutil.which("minio", path=f"{sys.prefix}/minio/bin")):
        pytest.skip("MinIO is not installed; .ci/run takes it from conda-forge")
    (port,), user, password = free_ports(1), secrets.token_hex(8), secrets.token_hex(16)
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}

    def healthy():
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{port}/minio/health/cluster").status == 200

    command = [program, "server", "--quiet", f"--address=127.0.0.1:{port}", folder]
    with subprocess.Popen(command, env=os.environ | settings | {"HOME": str(folder.parent)}) as server:
        try:
            until(healthy, 60)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()


@contextmanager
def chat_server(answer):
    """A scripted model's URL, and the requests to it. `answer(request)` gives a message, or a status and a text."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request | {"key": self.headers["Authorization"]})
            status, found = given if isinstance(given := answer(request), tuple) else (200, given)
            choice = status == 200 and {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **found}}
            body = json.dumps({"choices": [choice]} if choice else {"error": {"message": found}}).encode()
            self.send_response(status)
            for header in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                "Retry-After-Ms": 1,
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def calls(name, **arguments):
    """An assistant's message with one call, as OpenAI's API gives it."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": "theirs", "type": "function", "function": function}]}
