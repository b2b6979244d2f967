import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` by name, with ranges, and with the faults that the server is set to have."""

    def do_GET(self):
        server, start = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        if (content := server.files.get(self.path.lstrip("/"))) is None:
            return self.send_error(404)
        start *= server.ranges
        self.send_response(206 if start else 200)
        self.send_header("Content-Type", server.content_type)
        if server.lengths:
            self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        return self.wfile.write(content[start : server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files, server.starts = f"http://127.0.0.1:{server.server_port}", {}, []
        server.cut, server.ranges, server.lengths, server.content_type = None, True, True, "application/octet-stream"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("T2SPO_DATA", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "home"
