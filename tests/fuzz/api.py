"""Runs schemathesis against a gateway's own OpenAPI document: no 500, and no reply outside it.

uv run --with psutil --with schemathesis==4.32.5 tests/fuzz/api.py target/release/skillgate
"""

import json
import shutil
import subprocess
import sys
import urllib.error
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "benches"))
import harness  # noqa: E402

CHECKS = [
    "not_a_server_error",
    *(f"{part}_conformance" for part in ("status_code", "content_type", "response_headers", "response_schema")),
]
PINNED = """
[[operations]]
include-path-regex = "^/{route}/"
parameters = {{ "path.id" = "{id}", "query.wait" = 0 }}
"""


def refusal(server, skill):
    try:
        server.request("/invoke", {"skill": skill, "idempotency_key": skill})
    except urllib.error.HTTPError as error:
        return json.load(error)
    raise AssertionError(f"{skill} was not refused")


def passes(server, directory, config, *flags):
    (directory / "schemathesis.toml").write_text(config)
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *flags]
    return subprocess.run([*command, "--seed=1", f"--checks={','.join(CHECKS)}"], cwd=directory).returncode == 0


with harness.scratch(Path("/tmp")) as directory:
    shutil.copytree(ROOT / "tests/stored/skills", directory / "skills")
    with harness.gateway(harness.binary_path(sys.argv[1]), directory, {"routing": {"model": "none"}}) as server:
        # Made-up ids meet only 404s, so one run gets a call in doubt and a pending approval.
        real = PINNED.format(route="invocations", id=refusal(server, "ship")["meta"]["invocation_id"])
        real += PINNED.format(route="approvals", id=refusal(server, "refund")["error"]["details"]["approval_id"])
        runs = [passes(server, directory, real, "--include-path-regex=[{]id[}]"), passes(server, directory, "")]
sys.exit(not all(runs))
