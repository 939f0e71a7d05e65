"""Builds a database of each store with a given binary, and saves it with what that binary answers from it.

    uv run --with psutil tests/stored/build.py target/release/skillgate NAME

tests/it/stored.rs opens every one of them with today's code. Add one when the format changes, and never rebuild one
that a release wrote.
"""

import json
import shutil
import sqlite3
import sys
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent.parent / "benches"))
import harness  # noqa: E402

BINARY, NAME = harness.binary_path(sys.argv[1]), sys.argv[2]
FOREVER = "36500d"


def fill(server, key):
    def send(path, body=None, headers=None):
        headers = {"Authorization": f"Bearer {key}", "X-Conversation-Id": "chat", **(headers or {})}
        request = urllib.request.Request(server.url + path, body and json.dumps(body).encode(), headers)
        try:
            return json.load(harness.DIRECT.open(request))
        except urllib.error.HTTPError as refusal:
            return json.load(refusal)

    def call(skill, key=None, **arguments):
        return send("/invoke", {"skill": skill, "arguments": arguments, "idempotency_key": key})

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
    paths = [
        "/audit",
        f"/invocations/{small}",
        f"/invocations/{large}/result?pointer=/text&offset=21990",
        f"/approvals/{approval}",
    ]
    answers = {path: send(path) for path in paths}
    assert all(answer.get("success", True) for answer in answers.values()), answers
    return {"key": key, "answers": answers}


def build(store, postgres):
    with harness.scratch(Path("/tmp")) as directory:
        shutil.copytree(HERE / "skills", directory / "skills")
        url = postgres.reset() if postgres else f"sqlite:{directory}/fixture.db"
        key = harness.output(BINARY, "keys", "create", "fixture", "--role", "admin", "--database-url", url)
        retention = dict.fromkeys(["keys", "results", "questions"], FOREVER)
        settings = {"database_url": url, "replica": "fixture", "retention": retention, "routing": {"model": "none"}}
        with harness.gateway(BINARY, directory, {**settings, "approvals": {"expires_after": FOREVER}}) as server:
            expected = fill(server, key)
        if postgres:
            lines = harness.output(postgres.programs / "pg_dump", "--inserts", "--no-owner", url).splitlines()
            lines = [line for line in lines if line and not line.startswith(("--", "\\", "SET "))]
        else:
            with closing(sqlite3.connect(directory / "fixture.db")) as file:
                lines = ["PRAGMA foreign_keys = OFF;", *file.iterdump()]
    (HERE / NAME).mkdir(exist_ok=True)
    (HERE / NAME / f"{store}.sql").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (HERE / NAME / f"{store}.json").write_text(json.dumps(expected, indent=1) + "\n")


build("sqlite", None)
with harness.postgres(Path("/tmp")) as server:
    build("postgres", server)
