"""Builds a database of each store with a given binary, and saves it with what that binary answers from it.

    uv run --with psutil tests/stored/build.py target/release/skillgate NAME

tests/it/stored.rs opens every one of them with today's code. Add one when the format changes, and never rebuild one
that a release wrote. The binary must know format 2. tests/upgrade/run.py uses `fill` with an older one.
"""

from __future__ import annotations

import json
import shutil
import sqlite3
import sys
import threading
import urllib.error
import urllib.request
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent / "benches"))
import harness  # noqa: E402

FOREVER = "36500d"
Json = dict[str, Any]


@dataclass
class Client:
    url: str
    key: str

    def send(self, path: str, body: Json | bytes | None = None, headers: Json | None = None) -> Any:
        """Returns the response's JSON, or else its text, whatever its status."""
        headers = {"Authorization": f"Bearer {self.key}", "X-Conversation-Id": "chat", **(headers or {})}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            reply = harness.DIRECT.open(urllib.request.Request(self.url + path, data, headers))
        except urllib.error.HTTPError as refusal:
            reply = refusal
        return json.load(reply) if reply.headers.get_content_type() == "application/json" else reply.read().decode()

    def call(self, skill: str, key: str | None = None, **arguments: object) -> Any:
        return self.send("/invoke", {"skill": skill, "arguments": arguments, "idempotency_key": key})


def fill(client: Client) -> list[str]:
    """Stores what every format can hold, and returns the paths that read it back."""
    send, call = client.send, client.call
    send("/route", {"query": "Look up my order"})
    small = call("lookup", size="2", pin="pin-1234")["meta"]["invocation_id"]
    send(f"/invocations/{small}/feedback", {"rating": "good", "note": "Quick"})
    large = call("lookup", size=11_000)["meta"]["invocation_id"]
    approval = call("refund", "paid", order=81)["error"]["details"]["approval_id"]
    send(f"/approvals/{approval}/approve", {"note": "Seen the photo"})
    assert call("refund", "paid", order=81)["success"]
    assert call("ship", "lost")["error"]["details"]["may_have_run"]
    assert call("credit", order=7)["success"]
    function = {"name": "credit", "arguments": '{"order":8}'}
    turn = {"role": "assistant", "tool_calls": [{"id": "call_0", "type": "function", "function": function}]}
    assert send("/invoke?provider=openai", turn, {"Idempotency-Key": "turn"})["results"][0]["success"]
    unspent = call("refund", "later", order=82)["error"]["details"]["approval_id"]
    send(f"/approvals/{unspent}/approve", {"note": "Not used yet"})
    return [
        "/audit",
        f"/invocations/{small}",
        f"/invocations/{large}/result?pointer=/text&offset=21990",
        f"/approvals/{approval}",
    ]


class Model(BaseHTTPRequestHandler):
    """Stands in for a model, so that a record has tokens to count."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        choice = {"message": {"role": "assistant", "content": "Two shoes."}, "finish_reason": "stop"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [choice], "usage": {"prompt_tokens": 12, "completion_tokens": 3}}).encode()
        )


def fill_format_2(client: Client, server: harness.Server, skills: Path) -> list[str]:
    """Stores what format 2 added, and returns the paths that read it back."""
    send, call = client.send, client.call
    upload = send("/files?name=order.txt", "订单 81".encode(), {"Content-Type": "text/plain"})
    receipt = call("shop:receipt")
    rated = receipt["meta"]["invocation_id"]
    for rating in ["bad", "good"]:
        send(f"/invocations/{rated}/feedback", {"rating": rating})
    assert call("shop:tip", "tip", amount=7)["success"]
    assert call("summary")["success"]

    ben = {"X-On-Behalf-Of": "ben", "X-Conversation-Id": "erased"}
    assert send("/invoke", {"skill": "shop:tip", "arguments": {"amount": 1}, "idempotency_key": "ben"}, ben)["success"]
    send("/erase", {"on_behalf_of": "ben", "project": "default"})
    assert send("/audit?on_behalf_of=ben")["items"][0]["erased"]

    taught = {"X-Conversation-Id": "taught"}
    send("/route", {"query": "What does postage cost?"}, taught)
    assert send("/invoke", {"skill": "shipping"}, taught)["success"]
    server.wait("the router to learn", lambda: send("/learned?skill=shipping")["items"], 30)

    # Only the database has the pinned revision, since the manifest in the repository has another price.
    manifest = skills / "shipping/skill.yaml"
    manifest.write_text(manifest.read_text().replace("600", "5"))
    server.wait("the edit", lambda: send("/skills/reload", {}) and call("shipping")["data"] == 5, 30)
    send("/skills/shipping/pin", {"reason": "Wrong price"})
    send("/skills/retired/disable", {"reason": "No longer sold"})
    events = "type=key.*,skill.pinned,skill.disabled,user.*,approval.approved"
    return [upload["url"], receipt["files"][0]["url"], "/feedback", "/learned", f"/events?{events}"]


def build(binary: Path, name: str, postgres: harness.Postgres | None) -> None:
    model = HTTPServer(("127.0.0.1", harness.free_port()), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    # The test applies these settings too.
    shared = {
        "retention": dict.fromkeys(["keys", "results", "files", "questions"], FOREVER),
        "budgets": [{"name": "tips", "skills": ["shop:tip"], "sum": "params.amount", "max": 10, "every": FOREVER}],
    }
    with harness.scratch(Path("/tmp")) as directory:
        for skills in [HERE / "skills", HERE / "2/skills"]:
            shutil.copytree(skills, directory / "skills", dirs_exist_ok=True)
        url = postgres.reset() if postgres else f"sqlite:{directory}/fixture.db"
        create = [str(binary), "keys", "create", "--database-url", url]
        key = harness.output(*create, "fixture", "--role", "admin")
        users_key = harness.output(*create, "phone", "--role", "agent", "--user", "ann")
        address = f"http://127.0.0.1:{model.server_port}/v1"
        settings = {
            **shared,
            "database_url": url,
            "replica": "fixture",
            "routing": {"model": "none"},
            "approvals": {"expires_after": FOREVER},
            "models": [{"name": "small", "provider": "openai", "url": address, "model": "small", "skills": ["*"]}],
            "settings": [{"skills": ["remote*"], "values": {"description": "Finds an order."}}],
        }
        with harness.gateway(binary, directory, settings) as server:
            client = Client(server.url, key)
            paths = fill(client) + fill_format_2(client, server, directory / "skills")
            answers = {path: client.send(path) for path in paths}
        for path, answer in answers.items():
            if isinstance(answer, dict):
                assert answer.get("success", True), (path, answer)
                # The feed's cursor moves on when a later gateway adds events.
                answer.pop("next_cursor", None)
        if postgres:
            lines = harness.output(postgres.programs / "pg_dump", "--inserts", "--no-owner", url).splitlines()
            lines = [line for line in lines if line and not line.startswith(("--", "\\", "SET "))]
        else:
            with closing(sqlite3.connect(directory / "fixture.db")) as file:
                lines = ["PRAGMA foreign_keys = OFF;", *file.iterdump()]
    files = {path: answers.pop(path) for path in paths if path.startswith("/files/")}
    expected = {"key": key, "users_key": users_key, "settings": shared, "files": files, "answers": answers}
    store = "postgres" if postgres else "sqlite"
    (HERE / name).mkdir(exist_ok=True)
    (HERE / name / f"{store}.sql").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (HERE / name / f"{store}.json").write_text(json.dumps(expected, indent=1) + "\n")


def main() -> None:
    binary, name = harness.binary_path(sys.argv[1]), sys.argv[2]
    build(binary, name, None)
    with harness.postgres(Path("/tmp")) as server:
        build(binary, name, server)


if __name__ == "__main__":
    harness.run(main)
