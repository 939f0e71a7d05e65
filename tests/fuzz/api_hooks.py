"""Gives most of schemathesis's requests real ids, since made-up ones meet only 404s. `api.py` loads this.

Each thing is made when a request first needs it, and made again after a request has used it up.
"""

import collections
import os
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import requests
import schemathesis

USER, CONVERSATION = "ann", "chat"
session = requests.Session()
session.trust_env = False


def post(path, body=None, headers=None):
    return session.post(os.environ["URL"] + path, json=body, headers=headers, timeout=60).json()


def invoke(skill, arguments=None, headers=None):
    body = {"skill": skill, "arguments": arguments or {}, "idempotency_key": str(uuid.uuid4())}
    return post("/invoke", body, headers)


def finished_call():
    """A call that follows a routed request and gets good feedback, so that the router learns from it."""
    headers = {"X-Conversation-Id": CONVERSATION, "X-On-Behalf-Of": USER}
    post("/route", {"query": f"where is parcel {uuid.uuid4()}"}, headers)
    call = invoke("lookup", headers=headers)["meta"]["invocation_id"]
    post(f"/invocations/{call}/feedback", {"rating": "good"})
    return call


def script_run():
    return invoke("skillgate_run_script", {"skill": "report", "script": "scripts/write.sh"})["meta"]["invocation_id"]


def held_collection():
    document = Path("api.yaml")
    document.write_text(document.read_text().replace("summary: ", "summary: A"))
    post("/skills/reload")
    return "remote"


def disabled_skill():
    post("/skills/credit/disable")
    return "credit"


def pinned_skill():
    post("/skills/credit/pin")
    return "credit"


MAKERS = {
    "call": finished_call,
    "script run": script_run,
    "call in doubt": lambda: invoke("pay")["meta"]["invocation_id"],
    "running call": lambda: invoke("slow", headers={"Prefer": "respond-async"})["meta"]["invocation_id"],
    "approval": lambda: invoke("refund", {"order": str(uuid.uuid4())})["error"]["details"]["approval_id"],
    "file": lambda: post("/files?name=a.json", {"a": 1})["id"],
    "conversation": lambda: real("call") and CONVERSATION,
    "user": lambda: real("call") and USER,
    "skill": lambda: real("call") and "lookup",
    "disabled skill": disabled_skill,
    "pinned skill": pinned_skill,
    "held collection": held_collection,
}
# What the path of each operation names.
IN_PATH = {
    **dict.fromkeys(["get_approval", "approve", "deny"], "approval"),
    **dict.fromkeys(["get_conversation", "get_summary"], "conversation"),
    **dict.fromkeys(["download_file", "delete_file"], "file"),
    **dict.fromkeys(["get_invocation", "get_result", "give_feedback", "replay_invocation"], "call"),
    **dict.fromkeys(["get_skill", "disable_skill", "pin_skill"], "skill"),
    "get_file": "script run",
    "cancel_invocation": "running call",
    "resolve_invocation": "call in doubt",
    "accept_definition": "held collection",
    "enable_skill": "disabled skill",
    "unpin_skill": "pinned skill",
}
# What a field of a query or of a body names.
IN_FIELD = {
    **dict.fromkeys(["skill", "expected_skill", "names"], "skill"),
    **dict.fromkeys(["invocation_id", "parent_id", "repeats_of"], "call"),
    "conversation_id": "conversation",
    "on_behalf_of": "user",
}
USING_UP = "approve deny delete_file cancel_invocation resolve_invocation accept_definition enable_skill unpin_skill"
UNDONE_BY = {"disable_skill": "enable", "pin_skill": "unpin"}

made, cursors, requests_to = {}, {}, collections.Counter()


def real(kind):
    if kind not in made:
        made[kind] = MAKERS[kind]()
    return made[kind]


@schemathesis.hook
def before_call(context, case, kwargs):
    operation, query = case.operation.definition.raw["operationId"], case.query or {}
    if "wait" in query:
        query["wait"] = 0
    # One request in four stays as it was generated.
    requests_to[operation] += 1
    if requests_to[operation] % 4 == 0:
        return
    if operation in IN_PATH:
        case.path_parameters["id" if "{id}" in case.path else "name"] = real(IN_PATH[operation])
    if operation == "get_file":
        case.path_parameters["name"] = "report.txt"
    for fields in (query, case.body if isinstance(case.body, dict) else {}):
        fields.update({name: real(IN_FIELD[name]) for name in fields.keys() & IN_FIELD.keys()})
    if operation in cursors:
        query.update(dict.fromkeys(query.keys() & {"cursor", "after"}, cursors[operation]))
    if operation == "try_policy" and isinstance(case.body, dict):
        case.body["skills"] = [real("skill")]


@schemathesis.hook
def after_call(context, case, response):
    # Schemathesis also tries the methods that a path does not have.
    if case.method.upper() != case.operation.method.upper():
        return
    operation = case.operation.definition.raw["operationId"]
    with Path("replies.txt").open("a") as replies:
        print(operation, response.status_code, file=replies)
    if response.status_code >= 300:
        return
    if operation in USING_UP.split():
        made.pop(IN_PATH[operation], None)
    elif operation in UNDONE_BY:
        post(f"{urlsplit(response.request.url).path.rpartition('/')[0]}/{UNDONE_BY[operation]}")
    elif operation in ("erase_user", "delete_learned"):
        for kind in ("call", "conversation", "user", "skill"):
            made.pop(kind, None)
    elif response.headers.get("content-type") == ["application/json"] and b'"next_cursor":"' in response.content:
        cursors[operation] = response.json().get("next_cursor")
