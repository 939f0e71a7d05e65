"""Runs schemathesis against a gateway's own OpenAPI document: no 500, no reply outside the document, and at least one
success for each operation. `api_hooks.py` gives the requests real ids.

uv run --with psutil --with schemathesis==4.32.5 tests/fuzz/api.py target/release/skillgate [SCHEMATHESIS_FLAG]...
"""

import collections
import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benches"))
import harness  # noqa: E402

CHECKS = [
    "not_a_server_error",
    *(f"{part}_conformance" for part in ("status_code", "content_type", "response_headers", "response_schema")),
]
SETTINGS = {
    "routing": {"model": "none"},
    "policies": [{"name": "small", "skills": ["lookup"], "when": "params.size > 100", "then": "deny"}],
    "budgets": [{"name": "lookups", "skills": ["lookup"], "max": 100_000, "every": "24h"}],
}
SKILL_FILES = {
    "pay/skill.yaml": "description: Pays, and never hears back.\nreadonly: false",
    "pay/run.py": "def run(params):\n    raise TimeoutError",
    "slow/skill.yaml": "description: Takes its time.\nreadonly: true",
    "slow/run.py": "import asyncio\n\nasync def run(params):\n    await asyncio.sleep(3)",
    "report/SKILL.md": "---\nname: report\ndescription: Writes a report.\n---\nRun scripts/write.sh.",
    "report/scripts/write.sh": "echo done > report.txt",
}


class QuietFiles(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def write_skills(directory):
    """Besides the skills, this serves the document of a remote collection, which the hooks change to have it held."""
    shutil.copytree(ROOT / "tests/stored/skills", directory / "skills")
    shutil.copy(ROOT / "examples/collections/holidays/api.yaml", directory)
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(QuietFiles, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    remote = f"from: {{openapi: '{url}/api.yaml', url: '{url}'}}\nexpose: ['*']"
    for name, content in {**SKILL_FILES, "remote/skill.yaml": remote}.items():
        (directory / "skills" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "skills" / name).write_text(content)


def report(document, replies):
    """Prints the statuses that each operation answered with, and returns the operations that never succeeded."""
    statuses = {it["operationId"]: collections.Counter() for path in document["paths"].values() for it in path.values()}
    for operation, status in map(str.split, replies):
        statuses[operation][status] += 1
    for operation, counts in statuses.items():
        print(f"{operation:20}", *(f"{status}: {count}" for status, count in sorted(counts.items())), sep="  ")
    print(f"{len(replies)} requests to {len(statuses)} operations")
    return [operation for operation, counts in statuses.items() if not any(it.startswith("2") for it in counts)]


with harness.scratch(Path("/tmp")) as directory:
    write_skills(directory)
    with harness.gateway(harness.binary_path(sys.argv[1]), directory, SETTINGS) as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed=1"]
        variables = {"SCHEMATHESIS_HOOKS": str(Path(__file__).resolve().with_name("api_hooks.py")), "URL": server.url}
        flags = [f"--checks={','.join(CHECKS)}", "--max-examples=100", "--request-timeout=60", *sys.argv[2:]]
        run = subprocess.run([*command, *flags], cwd=directory, env={**os.environ, **variables})
        untried = report(server.request("/openapi.json"), (directory / "replies.txt").read_text().splitlines())
sys.exit(f"These never succeeded: {', '.join(untried)}" if untried else run.returncode)
