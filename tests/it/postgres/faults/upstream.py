"""An MCP server with one tool, `pay`, which adds its `id` to the file of effects.

Usage: upstream.py OUT [PORT]. Without a port it speaks over stdio, and crashes after its next effect when the file
`crash` appears in OUT.
"""

import json
import os
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OUT = sys.argv[1]
IS_LOCAL = len(sys.argv) == 2
RESULTS = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "pay", "description": "Pays.", "inputSchema": {"type": "object"}}]},
    "ping": {},
}
sessions = set()


def pay(arguments):
    time.sleep(0.005)
    with open(f"{OUT}/effects", "a") as effects:
        effects.write(f"{arguments['id']}\n")
    if IS_LOCAL:
        with suppress(FileNotFoundError):
            os.unlink(f"{OUT}/crash")
            os._exit(3)
    time.sleep(0.005)
    return {"content": [], "structuredContent": {"id": arguments["id"]}}


def answer(request):
    """Returns the line that answers a request. A notification has none."""
    if "id" not in request:
        return b""
    if request["method"] == "tools/call":
        outcome = {"result": pay(request["params"]["arguments"])}
    elif request["method"] in RESULTS:
        outcome = {"result": RESULTS[request["method"]]}
    else:
        outcome = {"error": {"code": -32601, "message": "No such method"}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode() + b"\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", session=None):
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if session:
            self.send_header("mcp-session-id", session)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(405)

    do_DELETE = do_GET

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session = self.headers["mcp-session-id"]
        if request["method"] == "initialize":
            sessions.add(session := uuid.uuid4().hex)
        if session not in sessions:
            return self.reply(404 if session else 400)
        body = answer(request)
        return self.reply(200 if body else 202, body, session)


if IS_LOCAL:
    with ThreadPoolExecutor(32) as pool:
        for line in sys.stdin:
            pool.submit(lambda line=line: os.write(1, answer(json.loads(line))))
else:
    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
