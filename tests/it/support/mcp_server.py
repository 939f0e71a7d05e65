"""An MCP server that misbehaves on request, which no real one does. It speaks either era, over stdio or HTTP.

Usage: mcp_server.py OUT ERA [PORT]. It keeps its effects in the directory OUT. There, `tools.json` overrides its
tools by name, with null for one that is gone. ERA is `modern`, `legacy`, or a legacy server that meets an unknown
first message with silence (`silent`) or by exiting (`strict`).
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

OUT, ERA = Path(sys.argv[1]), sys.argv[2]
NAMES = "echo result write wait remember recall crash ask announce pid environment read_file big".split()
sessions, answers, output_lock = {}, queue.Queue(), threading.Lock()


def note(file, line):
    with open(OUT / file, "a") as lines:
        lines.write(f"{line}\n")


def print_line(line):
    with output_lock:
        print(line, flush=True)


def encoded(message):
    """As in the TypeScript SDK, the id comes last."""
    fields = {**message, "jsonrpc": "2.0"}
    return json.dumps(dict(sorted(fields.items(), key=lambda field: field[0] == "id")))


def tools(state):
    listed = {name: {"description": f"Does {name}.", "inputSchema": {"type": "object"}} for name in NAMES}
    if (OUT / "tools.json").exists():
        listed.update(json.loads((OUT / "tools.json").read_text()))
    listed.update(state.get("tools", {}))
    return [{"name": name, **tool} for name, tool in listed.items() if tool]


def call(name, arguments, request, state, send):
    if "print" in arguments:
        print(arguments["print"], file=sys.stderr, flush=True)
    for line in arguments.get("log", []):
        print_line(line.replace("ID", str(request["id"])))
    for report in arguments.get("progress", []):
        token = request["params"]["_meta"]["progressToken"]
        send({"method": "notifications/progress", "params": {"progressToken": token, **report}})
    if "print_state" in arguments:
        print(state, file=sys.stderr, flush=True)
    if arguments.get("child"):
        note("processes", os.getpid())
        note("processes", subprocess.Popen(["sleep", f"300.{os.getpid()}"]).args[1])
    if name in ("write", "wait", "crash"):
        note("effects", name)
    if name == "result":
        return arguments
    if name == "crash":
        os._exit(3)
    if name == "ask" and ERA == "modern":
        return {"resultType": "input_required", "inputRequests": {"a": {"method": arguments["method"]}}}
    value = arguments
    if name == "wait":
        while not (OUT / "gate").exists():
            time.sleep(0.01)
        note("effects", "waited")
    elif name == "remember":
        state.update(arguments)
        Path(os.environ.get("SKILL_DATA_DIR", OUT), "kept").write_text(json.dumps(arguments))
    elif name == "recall":
        kept = Path(os.environ.get("SKILL_DATA_DIR", "/nowhere"), "kept")
        value = {"memory": state, "disk": json.loads(kept.read_text()) if kept.exists() else {}}
    elif name == "ask":
        send({"id": "q", "method": arguments["method"], "params": {}})
        return {"isError": True, "content": [{"type": "text", "text": answers.get()["error"]["message"]}]}
    elif name == "announce":
        state["tools"] = arguments
        send({"method": "notifications/tools/list_changed"})
    elif name == "pid":
        value = state.setdefault("id", uuid.uuid4().hex)
    elif name == "environment":
        value = {"variables": dict(os.environ), "argv": sys.argv, "meta": request["params"].get("_meta")}
    elif name == "read_file":
        value = Path(arguments["path"]).read_text()
    elif name == "big":
        value = "x" * arguments["bytes"]
    return {"content": [], "structuredContent": value}


def handle(request, state, send):
    """Returns the response to a message, or None if it has none."""
    method, params = request.get("method"), request.get("params", {})
    if method is None:
        return answers.put(request)
    note("methods", method)
    capabilities = {"tools": {"listChanged": True}}
    is_modern = "io.modelcontextprotocol/clientCapabilities" in params.get("_meta", {})
    if "id" not in request or method == "subscriptions/listen" or (is_modern and ERA == "silent"):
        return None
    if is_modern and ERA == "strict":
        os._exit(1)
    try:
        if is_modern != (ERA == "modern"):
            return {"id": request["id"], "error": {"code": -32601, "message": "Wrong era"}}
        if method == "server/discover":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}
        elif method == "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": capabilities}
        elif method == "tools/list":
            start = int(params.get("cursor", 0))
            result = {
                "tools": tools(state)[start : start + 5],
                **({"nextCursor": str(start + 5)} if tools(state)[start + 5 :] else {}),
            }
        elif method == "tools/call" and "error" in params["arguments"]:
            return {"id": request["id"], "error": params["arguments"]["error"]}
        elif method == "tools/call":
            result = call(params["name"], params["arguments"], request, state, send)
        else:
            result = {}
    except OSError as error:
        result = {"isError": True, "content": [{"type": "text", "text": str(error)}]}
    return {"result": result, "id": request["id"]}


def serve_stdio():
    state = {}

    def send(message):
        if message is not None:
            print_line(encoded(message))

    note("starts", "started")
    print("a banner that is no message", flush=True)
    print("starting up", os.environ.get("HTTPS_PROXY", ""), file=sys.stderr, flush=True)
    if (OUT / "broken").exists():
        sys.exit("KeyError: no such setting")
    for line in sys.stdin:
        threading.Thread(target=lambda line=line: send(handle(json.loads(line), state, send)), daemon=True).start()
    note("exits", "exited")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, message=None, **headers):
        body = b"" if message is None else encoded(message).encode()
        self.send_response(status)
        for name, value in {"content-type": "application/json", "content-length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def open_stream(self):
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n")

    def event(self, message):
        self.wfile.write(f"event: message\r\ndata: {encoded(message)}\r\n\r\n".encode())

    def do_GET(self):
        if "last-event-id" in self.headers:
            self.open_stream()
            return self.event(answers.get())
        if ERA != "modern" and self.headers["mcp-session-id"] not in sessions:
            return self.reply(404)
        self.open_stream()
        note("listeners", "listening")
        seen = (OUT / "notice").exists()
        while True:
            time.sleep(0.02)
            if seen != (seen := (OUT / "notice").exists()):
                self.event({"method": "notifications/tools/list_changed"})

    def do_DELETE(self):
        sessions.pop(self.headers["mcp-session-id"], None)
        note("exits", "deleted")
        self.reply(200)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        method, session = request.get("method"), self.headers["mcp-session-id"]
        how = request.get("params", {}).get("arguments", {}).get("http")
        if self.path != "/mcp/":
            return self.reply(307, location="/mcp/")
        if method == "tools/call":
            note("headers", json.dumps({name.lower(): value for name, value in self.headers.items()}))
        if (OUT / "forget").exists():
            (OUT / "forget").unlink()
            sessions.clear()
        if ERA == "modern" and self.headers["mcp-method"] != method:
            return self.reply(400, {"error": {"code": -32020, "message": "Header mismatch"}})
        if method == "subscriptions/listen":
            return self.do_GET()
        if method == "initialize":
            sessions[session := uuid.uuid4().hex] = {}
            return self.reply(200, handle(request, {}, None), **{"mcp-session-id": session})
        if ERA != "modern" and session not in sessions:
            return self.reply(404 if session else 400)
        state = sessions.get(session, {})
        if method != "tools/call" or how in ("json", "expire", "drop"):
            response = handle(request, state, None)
            if how == "drop":
                self.close_connection = True
                return None
            return self.reply(404) if how == "expire" else self.reply(200 if response else 202, response)
        self.open_stream()
        response = handle(request, state, self.event)
        if how == "resume":
            self.wfile.write(b"id: 1\nretry: 10\ndata:\n\n")
            return answers.put(response)
        return self.event(response)


if len(sys.argv) > 3:
    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[3])), Handler).serve_forever()
else:
    serve_stdio()
