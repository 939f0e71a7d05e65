"""Starts the servers that Skillgate is compared with. uv installs each apart from the others."""

import atexit
import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import harness
from harness import HERE, Postgres, Server

WORKERS = 2
QUIET_FASTMCP = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off"}
BASELINE_TABLE = """
    CREATE TABLE calls (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, started_at timestamptz NOT NULL DEFAULT now(),
        skill text NOT NULL, arguments jsonb NOT NULL, result jsonb NOT NULL, duration_ms float8 NOT NULL);
    CREATE INDEX ON calls (skill, started_at)
"""


@functools.cache
def install(*packages: str) -> Path:
    """An environment that lasts for the whole run, since compiling a peer takes longer than measuring it."""
    environment = Path(tempfile.mkdtemp(prefix="skillgate-bench-peer-"))
    atexit.register(shutil.rmtree, environment)
    harness.output("uv", "venv", "--python", sys.executable, environment)
    harness.output("uv", "pip", "install", "--compile-bytecode", "--python", environment, *packages)
    return environment


def fastmcp_python() -> Path:
    return install("fastmcp==4.2.10", "uvloop", "httptools") / "bin/python"


@contextmanager
def uvicorn(python: Path, app: str, directory: Path, variables: dict[str, str]) -> Iterator[Server]:
    port = harness.free_port()
    flags = f"--port {port} --workers {WORKERS} --loop uvloop --http httptools --no-access-log --no-proxy-headers"
    command = [str(python), "-m", "uvicorn", app, "--app-dir", str(HERE), *flags.split()]
    with harness.serve(command, port, directory, variables) as server:
        server.wait("every worker", lambda: server.log.read_text().count("startup complete") == WORKERS, 60)
        yield server


@contextmanager
def baseline(directory: Path, database: Postgres) -> Iterator[Server]:
    url = database.reset()
    database.sql("bench", BASELINE_TABLE)
    with uvicorn(Path(sys.executable), "baseline:app", directory, {"DATABASE_URL": url}) as server:
        yield server


@contextmanager
def fastmcp(directory: Path) -> Iterator[Server]:
    """The server gets a directory of its own, since a proxy or a gateway may run beside it."""
    (directory / "fastmcp").mkdir()
    with uvicorn(fastmcp_python(), "fastmcp_peer:app", directory / "fastmcp", QUIET_FASTMCP) as server:
        yield server


@contextmanager
def fastmcp_proxy(directory: Path, upstream: Server, keeps_session: bool) -> Iterator[Server]:
    variables = {**QUIET_FASTMCP, "UPSTREAM_URL": f"{upstream.url}/mcp", "KEEP_SESSION": "1" if keeps_session else ""}
    with uvicorn(fastmcp_python(), "fastmcp_proxy:app", directory, variables) as server:
        yield server


@contextmanager
def toolbox(directory: Path, upstream_url: str) -> Iterator[Server]:
    program = next(install("toolbox-server==1.15.0").glob("lib/*/site-packages/toolbox_server/bin/toolbox"))
    source = {"kind": "source", "name": "sums", "type": "http", "baseUrl": upstream_url, "allowPrivateNetworks": True}
    tool = {"kind": "tool", "name": "add", "type": "http", "source": "sums", "method": "GET", "path": "/add"}
    parameters = [{"name": name, "type": "integer", "description": "A number."} for name in "ab"]
    documents = [source, {**tool, "description": "Adds two integers.", "queryParams": parameters}]
    (directory / "tools.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    port = harness.free_port()
    flags = f"--config tools.yaml -a 127.0.0.1 -p {port} --disable-version-check --disable-reload --log-level ERROR"
    with harness.serve([program, *flags.split()], port, directory, {}) as server:
        server.wait("Toolbox", lambda: server.request("/") or True, 60)
        yield server


@contextmanager
def upstream(parent: Path) -> Iterator[Server]:
    port = harness.free_port()
    with (
        harness.scratch(parent) as directory,
        harness.serve([sys.executable, HERE / "upstream.py", str(port)], port, directory, {}) as server,
    ):
        server.wait("the upstream", lambda: "listening" in server.log.read_text(), 60)
        yield server
