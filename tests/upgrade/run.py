"""Upgrades a gateway from release 415c16b, on SQLite and on Postgres, and runs that release's documented examples.

    uv run --with psutil tests/upgrade/run.py OLD_BINARY NEW_BINARY OLD_CHECKOUT

The old binary stores every kind of data and is killed during a write. The new one starts on the same database and state
directory. It must give the same answers and repeat no write. Pass the old binary twice to check this script itself.
It needs curl, git, jq, node, npm, pg_dump, sqlite3 and uv, and exits 1 if any check fails.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "benches"), str(ROOT / "tests/stored")]
import build  # noqa: E402
import harness  # noqa: E402
from build import Client, Json  # noqa: E402

PAY = """import os, time
def run(params, context):
    with open(context["data_dir"] + "/effects", "a") as file:
        print(params["id"], file=file)
    how = params.get("how")
    if how == "crash":
        os._exit(1)
    time.sleep(60 if how == "hang" else 0)
    return {"success": how != "fail", "error": "Declined"} if how else {"paid": params["id"]}
"""
WRITE = "description: Pays.\nparameters: [{name: id, required: true}, {name: how}]\n"
READ = "description: Reads.\nreadonly: true\nretries: 0\n"
# The changelog says how the schemas for OpenAI Chat, Bedrock and MCP have changed.
PROVIDERS = ["openai-responses", "anthropic", "gemini"]
SKILLS = {
    "pay/skill.yaml": WRITE + "readonly: false",
    "slow_pay/skill.yaml": WRITE + "readonly: false\ntimeout: 300ms",
    "pay_once/skill.yaml": WRITE + "readonly: false\nidempotency: {by: [id]}",
    "maybe_pay/skill.yaml": WRITE,
    "big_pay/skill.yaml": WRITE + "readonly: false\nconfirmation_required: true",
    **{f"{name}/run.py": PAY for name in ["pay", "slow_pay", "pay_once", "maybe_pay", "big_pay"]},
    "checkout/skill.yaml": WRITE + "pipeline: [{skill_id: pay, input_template: {id: '{{ params.id }}'}}]",
    "misshapen/skill.yaml": READ + "output: {type: integer}\nrun: {command: [echo, text]}",
    "limited/skill.yaml": READ + "run: {command: [echo, '1']}",
    "no_code/skill.yaml": READ + "parameters: []",
    "edited/skill.yaml": READ,
    "edited/run.py": "def run(params):\n    return 'first'",
    "installed/skill.yaml": READ,
    "installed/requirements.txt": "answer==1.0",
    "installed/run.py": "import answer\ndef run(params):\n    return answer.VALUE",
    "node/skill.yaml": READ,
    "node/run.js": "exports.run = async (params, context) => [2n ** 70n, new Date(0), await context.call('edited', {})"
    ".then((reply) => reply.data)];",
    "notes/SKILL.md": "---\nname: notes\ndescription: Takes notes.\n---\nRun scripts/copy.sh.",
    "notes/scripts/copy.sh": '[ -n "$1" ] || cat > note.txt\ncat note.txt',
    "types/skill.yaml": READ,
    "types/run.py": "import datetime as d, decimal, pathlib\ndef run(params):\n    return {'success': True, 'page': 1, "
    "'data': [d.date(2024, 2, 29), d.timedelta(minutes=1), decimal.Decimal('1.10'), pathlib.Path('a'), b'ab', {2, 1}]}",
}
# The first call of this turn waits for an approval, so the second is skipped.
HELD_CALLS = [{"type": "tool_use", "id": name, "name": name, "input": {"id": "held"}} for name in ["big_pay", "pay"]]
HELD_TURN: tuple[str, Json, Json] = "/invoke?provider=anthropic", {"content": HELD_CALLS}, {"Idempotency-Key": "held"}
# These parts of a response differ from one request to the next.
UNSTABLE = {"duration_ms", "replicas", "since", "until", "series"}


@dataclass
class Site:
    """One installation, with its skills, database and state directory."""

    name: str
    directory: Path
    checkout: Path
    postgres: harness.Postgres | None
    database_url: str
    keys: dict[str, str] = field(default_factory=dict)
    passed: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    def check(self, kind: str, what: str, expected: object, actual: object) -> None:
        found = list(differences(expected, actual, ""))
        if found:
            self.failures.append(f"{self.name}: {kind}: {what}: {'; '.join(found[:5])}")
        else:
            self.passed[kind] += 1

    def write(self, path: str, text: str) -> None:
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / path).write_text(text + "\n")

    def block(self, page: str, holding: str) -> str:
        """The first code block on a page of the old manual that holds this text."""
        text = (self.checkout / ("README.md" if page == "README" else f"docs/{page}.md")).read_text()
        blocks: list[str] = re.findall(r"^```\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        return next(block for block in blocks if holding in block)

    def keys_command(self, binary: Path, arguments: str) -> str:
        return harness.output(binary, "keys", *arguments.split(), "--database-url", self.database_url)

    def sql(self, statement: str) -> str:
        if self.postgres:
            return self.postgres.sql("bench", statement)
        return harness.output("sqlite3", self.directory / ".skillgate/skillgate.db", input=statement)

    def effects(self) -> list[str]:
        files = (self.directory / ".skillgate/data").rglob("effects")
        return sorted(line for file in files for line in file.read_text().split())

    def gateway(self, binary: Path) -> AbstractContextManager[harness.Server]:
        settings = {
            "database_url": self.database_url,
            "routing": {"model": "none"},
            "calls": {"lease": "5s", "key_wait": "100ms"},
            "scan": {"ready_timeout": "2m"},
            "dependencies": {"wheelhouse": str(self.directory / "wheels")},
            "rate_limits": [{"per": "skill", "skills": ["limited"], "calls": 1, "every": "1h"}],
        }
        return harness.gateway(binary, self.directory, settings)


def differences(expected: object, actual: object, path: str) -> Iterator[str]:
    """Where `actual` lacks a part of `expected`. It may have more fields."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in expected.keys() - UNSTABLE:
            yield from differences(expected[key], actual.get(key, "(absent)"), f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, item in enumerate(expected):
            yield from differences(item, actual[index], f"{path}/{index}")
    elif expected != actual:
        yield f"{path} is {actual!r:.400}, not {expected!r:.400}"


def install(site: Site) -> None:
    shutil.copytree(site.checkout / "skills", site.directory / "skills", symlinks=True)
    shutil.copytree(ROOT / "tests/stored/skills", site.directory / "skills/stored")
    for path, text in SKILLS.items():
        site.write(f"skills/{path}", text)
    site.write("skills/orders/skill.yaml", re.sub("secrets:.*", "", site.block("manifest", "orders:refund")))
    site.write("skills/orders/run.py", "def run(params):\n    return params")
    site.write("skills/stock/skill.yaml", site.block("writing-skills", "skills/stock/skill.yaml"))
    site.write("skills/stock/run.py", site.block("writing-skills", "skills/stock/run.py"))
    site.write("skills/nested/skill.yaml", READ)
    site.write("skills/nested/run.py", site.block("composition", "context.call"))
    site.write("skills/short.yaml", site.block("composition", "pipeline:").replace("cart:check:stock", "short"))
    site.write("skills/repaired.yaml", READ + "run: {command: [cat]}\n" + site.block("arguments", "x-aliases"))
    (site.directory / "wheels").mkdir()
    (site.directory / ".skillgate").mkdir()
    with zipfile.ZipFile(site.directory / "wheels/answer-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("answer.py", "VALUE = 42")
        wheel.writestr("answer-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n")
        wheel.writestr("answer-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("answer-1.0.dist-info/RECORD", "")


def create_keys(site: Site, old: Path) -> None:
    for name, options in {
        "root": "--role admin",
        "bot": "--role agent --project support --allow pay --allow date_utils",
        "lead": "--role approver --role auditor",
        "gone": "--role agent",
    }.items():
        site.keys[name] = site.keys_command(old, f"create {name} {options}")
    site.keys["bot, rotated"] = site.keys_command(old, "rotate bot --grace 1h")
    site.keys_command(old, "revoke gone")


def repeatable_requests(site: Site) -> dict[str, tuple[str, Json, Json]]:
    """Requests whose second answer must be the same before and after the upgrade."""

    def call(skill: str, key: str | None = None, headers: Json | None = None, /, **values: object) -> Any:
        return "/invoke", {"skill": skill, "arguments": values, "idempotency_key": key}, headers or {}

    calls = [{"type": "tool_use", "id": name, "name": "pay", "input": {"id": name}} for name in ["turn-0", "turn-1"]]
    tool_call = {"name": "pay", "arguments": {"id": "mcp"}, "_meta": {"skillgate/idempotency-key": "mcp"}}
    bot = {"Authorization": f"Bearer {site.keys['bot']}", "X-On-Behalf-Of": "ann"}
    return {
        "a sent key": call("pay", "sent", id="sent"),
        "an end user's key": call("pay", "sent", bot, id="ann"),
        "a reused key": call("pay", "sent", id="other"),
        "a missing key": call("pay", id="keyless"),
        "a failed write": call("pay", "failed", id="failed", how="fail"),
        "a crashed write": call("pay", "crashed", id="crashed", how="crash"),
        "a write that timed out": call("slow_pay", "slow", id="slow", how="hang"),
        "a possible write": call("maybe_pay", "maybe", id="maybe"),
        "a business key": call("pay_once", id="once"),
        "a business key in doubt": call("pay_once", id="once-crashed", how="crash"),
        "a resolved write": call("pay", "applied", id="applied", how="crash"),
        "a pipeline": call("checkout", "checkout", id="checkout"),
        "a pending approval": call("big_pay", "pending", id="pending"),
        "a denied approval": call("big_pay", "denied", id="denied"),
        "a used approval": call("big_pay", "used", id="used"),
        "a script": call("skillgate_run_script", "script", skill="notes", script="scripts/copy.sh", stdin="备忘"),
        "a large result": call("lookup", "large", size=30_000),
        "a turn": ("/invoke?provider=anthropic", {"role": "assistant", "content": calls}, {"Idempotency-Key": "two"}),
        "a call over MCP": (
            "/mcp",
            {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": tool_call},
            {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"},
        ),
        "a changed cart": call("cart:update:swap", "cart", user="u-1", old_sku="A-100", new_sku="A-101"),
        "a skill's data": call("cart:query:items", user="u-1"),
        "an environment": call("installed"),
        "a broken edit": call("edited"),
        "a revoked key": call("date_utils", None, {"Authorization": f"Bearer {site.keys['gone']}"}),
        "an allow list": call("lookup", None, bot),
        "a rotated key": call("pay", "sent", {**bot, "Authorization": f"Bearer {site.keys['bot, rotated']}"}, id="ann"),
        "a missing role": call("lookup", None, {"Authorization": f"Bearer {site.keys['lead']}"}),
        "an unknown skill": call("look_up"),
        "invalid arguments": call("lookup", size="many"),
        "invalid output": call("misshapen"),
        "an unavailable skill": call("no_code"),
        "a Node skill": call("node"),
        "Python's types": call("types"),
        "the manual's skill": call("stock", sku="A-100"),
        "the manual's manifest": call("orders:refund@1.4.0", order_id="R-2041"),
        "the manual's nested call": call("nested", sku="A-100"),
        "the manual's pipeline": call("short", user="u-1"),
        "the manual's repairs": call("repaired", priority="加急", timezone="CET", pin=""),
        "an instruction skill": call("weekly_report"),
    }


def stable(answer: Any) -> Any:
    """An answer without what belongs to one run. A replay names the first call, so it keeps that id."""
    if isinstance(answer, dict) and "meta" in answer and not answer["meta"].get("replayed"):
        error = answer["error"] and {key: value for key, value in answer["error"].items() if key != "message"}
        return {**answer, "error": error, "meta": {"replayed": False} if "replayed" in answer["meta"] else {}}
    return answer


def write_old_data(site: Site, server: harness.Server) -> tuple[Json, Json]:
    """Returns the answers to the repeatable requests, and those to every path that reads stored data."""
    client = Client(server.url, site.keys["root"])
    paths = build.fill(client)[1:]
    site.write("skills/edited/run.py", "def run(params):\n    return 'second'")
    server.wait("the edit", lambda: len(client.send("/skills/edited")["history"]) == 2)
    site.write("skills/edited/run.py", "def run(params) broken")
    server.wait("the broken edit", lambda: client.send("/skills/edited")["status"] == "stale")

    requests = repeatable_requests(site)
    first = {name: client.send(*request) for name, request in requests.items()}
    lead = Client(server.url, site.keys["lead"])
    for name, decision in [("a denied approval", "deny"), ("a used approval", "approve")]:
        lead.send(f"/approvals/{first[name]['error']['details']['approval_id']}/{decision}", {"note": "Checked"})
    client.send(*requests["a used approval"])
    applied = first["a resolved write"]["meta"]["invocation_id"]
    client.send(f"/invocations/{applied}/resolve", {"outcome": "applied", "note": "Seen", "data": {"refund": 17}})
    freed = client.call("pay", "freed", id="freed", how="crash")["meta"]["invocation_id"]
    client.send(f"/invocations/{freed}/resolve", {"outcome": "not_applied", "note": "Not seen"})
    lead.send(f"/invocations/{applied}/feedback", {"expected_skill": "refund", "note": "Asked for a refund"})
    client.send("/route", {"query": "zebra xylophone"})
    client.send("/invoke", {"skill": "pay", "arguments": {"id": "dry"}, "idempotency_key": "dry", "dry_run": True})
    client.send(*HELD_TURN)
    client.call("limited")
    client.call("limited")
    answers = {name: stable(client.send(*request)) for name, request in requests.items()}

    server.wait("the routed request to be stored", lambda: client.send("/audit/stats")["unknown_requests"], 30)
    until = "until=" + datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    records = client.send("/audit?limit=1000")["items"]
    print(f"{site.name}: {len(records)} old records:", dict(Counter(record["status"] for record in records)))
    paths += [f"/invocations/{record['id']}{part}" for record in records for part in ["", "/result"]]
    paths += [f"/invocations/{first['a script']['meta']['invocation_id']}/files/note.txt"]
    paths += [f"/audit?limit=1000&{until}&{query}" for query in ["", "arg.id=sent", "in_doubt=true", "skill=pay"]]
    paths += [f"/audit/stats?{until}", "/audit/cases", "/approvals", "/conversations/chat?limit=1000"]
    paths += [f"/skills/{name}" for name in ["pay", "installed", "cart:check:stock", "date_utils", "weekly_report"]]
    paths += [f"/tools?provider={provider}&builtins=false" for provider in PROVIDERS]
    stored = {path: client.send(path) for path in paths}
    assert "invalid_request" not in json.dumps([answers, stored]), "The old release must accept every request."
    return answers, stored


def upgrade(site: Site, old: Path, new: Path) -> None:
    install(site)
    create_keys(site, old)
    with site.gateway(old) as server:
        answers, stored = write_old_data(site, server)
        client = Client(server.url, site.keys["root"])
        keys = json.loads(site.keys_command(old, "list --all --json"))
        columns = site.sql(
            "SELECT column_name FROM information_schema.columns WHERE table_name = 'audit_log'"
            if site.postgres
            else "SELECT name FROM pragma_table_info('audit_log')"
        ).split()
        last = site.sql("SELECT max(CAST(id AS text)) FROM audit_log")
        view = f"SELECT {', '.join(columns)} FROM audit_log WHERE id <= '{last}' ORDER BY id"
        rows = site.sql(view).splitlines()
        running = {"skill": "pay", "arguments": {"id": "killed", "how": "hang"}, "idempotency_key": "killed"}
        client.send("/invoke", running, {"Prefer": "respond-async", "X-Conversation-Id": "killed"})
        server.wait("the write to start", lambda: "killed" in site.effects())
        server.process.kill()
    effects = site.effects()

    with site.gateway(new) as server:
        client = Client(server.url, site.keys["root"])
        for path, answer in stored.items():
            site.check("stored answers", path, answer, client.send(path))
        site.check("stored answers", "keys", keys, json.loads(site.keys_command(new, "list --all --json")))
        site.check("stored answers", "audit_log", rows, site.sql(view).splitlines())
        server.wait("the old lease to end", lambda: not client.send("/audit?status=running")["items"], 60)
        lost = {"error": {"code": "outcome_unknown", "details": {"may_have_run": True}}}
        site.check("repeated requests", "a killed write", lost, client.send("/invoke", running))
        for name, request in repeatable_requests(site).items():
            site.check("repeated requests", name, answers[name], client.send(*request))
        site.check("effects", "no write ran again", effects, site.effects())
        continue_old_work(site, client, answers)
        expected = sorted([*effects, "pending", "freed", "held", "held"])
        site.check("effects", "each write that was due ran once", expected, site.effects())
        run_examples(site, new, client)


def continue_old_work(site: Site, client: Client, answers: Json) -> None:
    def check(what: str, expected: object, actual: object) -> None:
        site.check("continued work", what, expected, actual)

    check("an unused approval", {"data": {"refunded": 82}}, client.call("refund", "later", order=82))
    for approval in client.send("/approvals?status=pending&skill=big_pay")["items"]:
        client.send(f"/approvals/{approval['id']}/approve", {})
    check("a pending approval", {"data": {"paid": "pending"}}, client.call("big_pay", "pending", id="pending"))
    check("a freed key", {"data": {"paid": "freed"}}, client.call("pay", "freed", id="freed"))
    turn = client.send(*HELD_TURN)
    check("a held turn", {"results": [{"success": True}] * 2}, turn)
    files = [{"name": "note.txt", "invocation_id": answers["a script"]["meta"]["invocation_id"]}]
    script = {"skill": "notes", "script": "scripts/copy.sh", "files": files, "args": ["note.txt"]}
    run = client.send("/invoke", {"skill": "skillgate_run_script", "arguments": script})
    check("a script's file", {"data": {"stdout": "备忘"}}, run)
    large = answers["a large result"]["meta"]["invocation_id"]
    page = client.call("skillgate_read_result", invocation_id=large, pointer="/text", offset=59_998)
    check("a large result", {"data": {"value": "订单"}}, page)


def run_examples(site: Site, new: Path, client: Client) -> None:
    """Runs the old manual's code blocks as they are printed, but with this gateway's address and a key."""
    site.write("home/.curlrc", f'silent\nheader = "Authorization: Bearer {client.key}"')
    (site.directory / "home/skillgate").symlink_to(new)
    shutil.copytree(site.checkout / "examples", site.directory / "examples")
    variables = {
        **os.environ,
        "PATH": f"{site.directory}/home:{os.environ['PATH']}",
        "CURL_HOME": str(site.directory / "home"),
        "SKILLGATE_URL": client.url,
        "SKILLGATE_KEY": client.key,
        "SKILLGATE_DATABASE_URL": site.database_url,
        "SKILLGATE_ROUTING_MODEL": "none",
    }

    def run(what: str, script: str, *expected: str) -> None:
        command = ["bash", "-euo", "pipefail", "-c", script.replace("localhost:8080", client.url)]
        result = subprocess.run(command, cwd=site.directory, env=variables, capture_output=True, text=True, check=False)
        printed = re.sub(r"\s", "", result.stdout)
        is_right = result.returncode == 0 and all(part.replace(" ", "") in printed for part in expected)
        site.check("examples", what, "", "" if is_right else result.stderr[-200:] + result.stdout[-200:] + "(failed)")

    def example(page: str, holding: str, *expected: str, **replaced: str) -> None:
        script = site.block(page, holding)
        for name, value in replaced.items():
            script = re.sub(rf"\$?\b{name}\b", value, script)
        run(f"{page}: {holding}", script, *expected)

    success = '"success":true'
    doubt = client.send("/audit?idempotency_key=killed&executed=true")["items"][0]["id"]
    read = client.send("/audit?skill=stock&order=oldest")["items"][0]["id"]
    approval = client.send("/approvals?status=pending&skill=orders:refund")["items"][0]["id"]
    example("README", "/audit?skill=date_utils", "Thursday", '"skill":"date_utils"')
    run("README: skillgate new", "skillgate new greet")
    deadline = time.monotonic() + 30
    while client.send("/skills/greet").get("status") != "ready" and time.monotonic() < deadline:
        time.sleep(0.1)
    run("README: greet", site.block("README", "new greet").split("\n", 2)[2], "Ada", "success")
    run("README: route", site.block("README", "/route").rsplit("\n", 2)[0], '"decision"', success)
    example("calls", "swap-1", success)
    example("calls", "--in-doubt", '"outcome":"applied"', ID=doubt)
    example("calls", "wait=60", '"refund":17', ID=doubt)
    run("approvals", site.block("approvals", "approvals show").replace("ID", approval).rsplit("\n", 2)[0], "R-2041")
    example("audit", "--since 2h", '"items"')
    run("audit: exports", re.sub(".*--follow.*", "", site.block("audit", "--follow")) + "cat calls.csv", "pay_once")
    for statement in site.block("audit", "FROM audit_log").replace("orders:refund", "refund").split(";")[:-1]:
        if site.postgres or "Postgres only" not in statement:
            site.check("examples", statement, "more than once" not in statement, bool(site.sql(statement + ";")))
    example("composition", "cart:update:replenish", success)
    example("routing", "这双鞋", "inventory__query__stock")
    example("samples", "上周五", "2024-03-08")
    example("samples", "sql_query", '"columns"')
    commit = "git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m 'Add a skill'"
    run("samples: git log", f"git init -q\n{commit}\n" + site.block("samples", "git log"), "Add a skill")
    run("insight", site.block("insight", "feedback").replace("/ID/", f"/{read}/").split("&&")[0], "Asked for a price")
    run("insight: replay", f"curl -X POST localhost:8080/invocations/{read}/replay", '"same":true')
    run("telemetry", "curl localhost:8080/metrics", "skillgate_calls_total", "skillgate_writes_in_doubt")
    run("security", "export CURL_HOME=/\n" + site.block("security", "keys create"), "date_utils", "support-bot")
    run("backup-and-upgrade", site.block("backup-and-upgrade", "umask").splitlines()[1 if site.postgres else 2])
    if site.postgres:
        return

    # The remaining examples do not depend on the store.
    old_samples = f"cd {site.checkout}\nexport SKILLGATE_STATE_DIR={site.directory}/check\n"
    run("README: check", old_samples + "skillgate check --strict")
    for config in ["config/skillgate.yaml", "config/kubernetes/skillgate.yaml"]:
        run(config, f"skillgate check --config {site.checkout / config} skills/stock")
    for page, holding in [
        ("approvals", "webhook_url"),
        ("dependencies", "wheelhouse"),
        ("git", "git:"),
        ("injection", "accepted_findings"),
        ("samples", "searxng_url"),
        ("sandbox", "sandbox:"),
        *(("security", key) for key in ["oidc:", "secrets:", "settings:", "rate_limits:"]),
    ]:
        site.write("example.yaml", re.sub(r"[\w.-]+\.example\b", "127.0.0.1:1", site.block(page, holding)))
        run(f"{page}: {holding}", "skillgate keys list --config example.yaml", "root")
    port = harness.free_port()
    with harness.serve([sys.executable, "scripted_model.py", str(port)], port, site.directory / "examples/agents", {}):
        script = re.sub("python3 .*", "", site.block("agents", "scripted_model.py")).replace("8081", str(port))
        script = script.replace("uv run", "for loop in openai_chat openai_responses anthropic_messages; do uv run")
        script = re.sub(r"openai_chat\.py.*", "$loop.py; done", script)
        run("agents: five loops", "export CURL_HOME=/\n" + script, "Thursday")


def main() -> None:
    old, new, checkout = harness.binary_path(sys.argv[1]), harness.binary_path(sys.argv[2]), Path(sys.argv[3]).resolve()
    parent = Path(tempfile.gettempdir())
    with harness.postgres(parent) as postgres, harness.scratch(parent) as first, harness.scratch(parent) as second:
        sites = [
            Site("SQLite", first, checkout, None, f"sqlite:{first}/.skillgate/skillgate.db"),
            Site("Postgres", second, checkout, postgres, postgres.reset()),
        ]
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(upgrade, site, old, new) for site in sites]
    for site in sites:
        counts = ", ".join(f"{count} {kind}" for kind, count in site.passed.items())
        print(*site.failures, f"{site.name}: passed {counts}; failed {len(site.failures)}", sep="\n")
    for run in runs:
        run.result()
    sys.exit(any(site.failures for site in sites))


if __name__ == "__main__":
    harness.run(main)
