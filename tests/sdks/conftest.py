"""`cargo test-sdks` starts a gateway and runs these tests against it. Every SDK talks to loopback."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx2
import pytest


@pytest.fixture
def gateway():
    with httpx2.Client(base_url=os.environ["SKILLGATE_URL"], timeout=120) as client:
        yield client


@contextmanager
def serve(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def scripted_model_url():
    from scripted_model import Handler

    with serve(Handler) as url:
        yield url


@pytest.fixture
def provider():
    """A provider's server that answers with `reply` and keeps the `requests` that it got."""
    state = SimpleNamespace(reply=None, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            state.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            body = json.dumps(state.reply).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with serve(Handler) as state.url:
        yield state
