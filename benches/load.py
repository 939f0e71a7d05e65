"""Calls per second, latency and memory under wrk, beside a FastAPI and Postgres baseline, FastMCP and MCP Toolbox."""

import argparse
import json
import secrets
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import harness
import peers
from harness import HERE, BenchmarkError, Postgres, Server

RECORDS = "SELECT count(*) FROM invocations WHERE status = 'success' AND executed"


@dataclass(frozen=True)
class Case:
    label: str
    server: str = "skillgate"
    against: str = "baseline"
    postgres: bool = False
    guards: bool = True
    skill: str = "add"
    mcp: bool = False
    more_skills: int = 0
    connections: int = 32
    # Another build than `--binary`.
    binary: Path | None = None


ONE: dict[str, Any] = {"connections": 1, "against": "baseline-latency"}
CASES = {
    "baseline": Case("FastAPI baseline", "baseline", postgres=True),
    "sqlite": Case("Python read, SQLite"),
    "postgres": Case("Python read, Postgres", postgres=True),
    "unguarded": Case("Python read, SQLite, no key or sandbox", guards=False, against="sqlite"),
    "crowded": Case("Python read, SQLite, 10,000 skills", more_skills=10_000, against="sqlite"),
    "sqlite-write": Case("Keyed write, SQLite", skill="add_write"),
    "postgres-write": Case("Keyed write, Postgres", postgres=True, skill="add_write"),
    "sqlite-serial": Case("Keyed write, one at a time, SQLite", skill="add_serial"),
    "postgres-serial": Case("Keyed write, one at a time, Postgres", postgres=True, skill="add_serial"),
    "toolbox": Case("MCP Toolbox, an `http` tool", "toolbox", "toolbox", mcp=True),
    "http": Case("`http` skill, SQLite", against="toolbox", skill="add_http"),
    "fastmcp": Case("FastMCP", "fastmcp", "fastmcp", mcp=True),
    "mcp": Case("Python read through `/mcp`, SQLite", against="fastmcp", mcp=True),
    "baseline-latency": Case("One connection: FastAPI baseline", "baseline", postgres=True, **ONE),
    "sqlite-latency": Case("One connection: SQLite", **ONE),
    "postgres-latency": Case("One connection: Postgres", postgres=True, **ONE),
}


@dataclass
class Target:
    server: Server
    bearer: str = ""
    # FastMCP and Toolbox keep no records.
    count_records: Callable[[], int] | None = None


@dataclass
class Sample:
    replies: int
    seconds: float
    p50_ms: float
    p99_ms: float
    rss_mb: float

    @property
    def rate(self) -> float:
        return self.replies / self.seconds


@contextmanager
def start(binary: Path, case: Case, directory: Path, database: Postgres | None) -> Iterator[Target]:
    with peers.upstream(directory) as upstream, ExitStack() as stack:
        if case.server == "baseline" and database:
            server = stack.enter_context(peers.baseline(directory, database))
            yield Target(server, "", lambda: int(database.sql("bench", "SELECT count(*) FROM calls")))
        elif case.server == "toolbox":
            yield Target(stack.enter_context(peers.toolbox(directory, upstream.url)))
        elif case.server == "fastmcp":
            yield Target(stack.enter_context(peers.fastmcp(directory)))
        else:
            write_skills(directory / "skills", upstream.url, case.more_skills)
            yield stack.enter_context(skillgate(binary, case, directory, database))


def write_skills(skills: Path, upstream_url: str, more: int) -> None:
    shutil.copytree(HERE / "skills", skills)
    serial = shutil.copytree(skills / "add_write", skills / "add_serial") / "skill.yaml"
    serial.write_text(serial.read_text().replace("concurrency: 64", "concurrency: 1"))
    request = {"method": "GET", "url": f"{upstream_url}/add", "query": {"a": "{{ params.a }}", "b": "{{ params.b }}"}}
    manifest = f"{(skills / 'add/skill.yaml').read_text()}run: {json.dumps({'http': request})}\n"
    for name in ("add_http", *(f"other_{number}" for number in range(more))):
        (skills / f"{name}.yaml").write_text(manifest)


@contextmanager
def skillgate(binary: Path, case: Case, directory: Path, database: Postgres | None) -> Iterator[Target]:
    file = directory / "audit.db"
    url = database.reset() if database else f"sqlite:{file}"
    create_key = ["keys", "create", "bench", "--role", "agent", "--database-url", url]
    bearer = harness.output(binary, *create_key, cwd=directory) if case.guards else ""

    def count_records() -> int:
        if database:
            return int(database.sql("bench", RECORDS))
        with closing(sqlite3.connect(file)) as connection:
            return int(connection.execute(RECORDS).fetchone()[0])

    settings = {
        "scan": {"ready_timeout": 250},
        "database_url": url,
        "workers": {"per_skill": peers.WORKERS},
        # `required`, so that a kernel without the sandbox cannot pass for one with it.
        "sandbox": {"mode": "required" if case.guards else "off"},
    }
    with harness.gateway(binary, directory, settings) as server:
        if case.more_skills:
            server.settle()
        yield Target(server, bearer, count_records)


def load(target: Target, case: Case, seconds: int) -> Sample:
    call = [case.skill, target.bearer, secrets.token_hex(8) if case.skill in ("add_write", "add_serial") else ""]
    url = target.server.url + ("/mcp" if case.mcp else "/invoke")
    flags = f"--threads 1 --connections {case.connections} --duration {seconds}s --timeout 10s"
    command = ["wrk", *flags.split(), "--script", str(HERE / "invoke.lua"), url, "--", *call]
    try:
        wrk = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    except FileNotFoundError:
        raise BenchmarkError("wrk was not found; install it first") from None
    rss_mb = 0.0
    while wrk.poll() is None:
        time.sleep(0.5)
        rss_mb = max(rss_mb, target.server.rss_mb())
    printed, complaint = wrk.communicate()
    if wrk.returncode != 0:
        raise BenchmarkError(f"wrk failed: {complaint}")
    figures = json.loads(printed.splitlines()[-1])
    if (failed := figures.pop("failed")) or not figures["replies"]:
        raise BenchmarkError(f"{case.label}: {figures['replies']} replies and {failed} failures. {complaint}")
    return Sample(**figures, rss_mb=rss_mb)


def measure(case: Case, options: argparse.Namespace, database: Postgres | None) -> Sample:
    with (
        harness.scratch(options.scratch) as directory,
        start(case.binary or options.binary, case, directory, database) as target,
    ):
        warm_up = load(target, case, options.warm_up)
        sample = load(target, case, options.seconds)
        replies = warm_up.replies + sample.replies
        records = target.count_records() if target.count_records else replies
    # Each time wrk stops, it abandons up to one call per connection, which may still be recorded.
    if not replies <= records <= replies + 2 * case.connections:
        raise BenchmarkError(f"{case.label}: {replies} replies, but {records} audit rows")
    return sample


def earlier_build(case: Case, binary: Path) -> Case:
    return replace(case, label=f"{case.label} (before)", binary=binary)


def row(case: Case, samples: dict[Case, list[Sample]], before: Path | None) -> list[str]:
    own = samples[case]
    rates = [sample.rate for sample in own]
    against, other = ("before", earlier_build(case, before)) if before else (case.against, CASES[case.against])
    peer = samples.get(other) if other != case else None
    return [
        case.label,
        f"{median(rates):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{median(rates) / median(sample.rate for sample in peer):.2f} × `{against}`" if peer else "",
        f"{median(sample.p50_ms for sample in own):.2f}",
        f"{median(sample.p99_ms for sample in own):.2f}",
        f"{median(sample.rss_mb for sample in own):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--before", type=harness.binary_path, help="an earlier build, to run in turns with it")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help="what to run")
    parser.add_argument("--seconds", type=harness.positive, default=10, help="length of one measurement")
    parser.add_argument("--warm-up", type=harness.positive, default=2, help="seconds of load before each")
    parser.add_argument("--rounds", type=harness.positive, default=5, help="measurements of each case")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where databases go: a real disk")
    options = parser.parse_args()
    harness.output(options.binary, "--version")

    samples: dict[Case, list[Sample]] = {}
    for case in (CASES[name] for name in options.cases):
        samples[case] = []
        if options.before and case.server == "skillgate":
            samples[earlier_build(case, options.before)] = []
    with ExitStack() as stack:
        needs_postgres = any(case.postgres for case in samples)
        database = stack.enter_context(harness.postgres(options.scratch)) if needs_postgres else None
        for number in range(options.rounds):
            # Every other round runs backwards, so that a machine that drifts favours no case.
            for case in reversed(samples) if number % 2 else samples:
                sample = measure(case, options, database if case.postgres else None)
                samples[case].append(sample)
                print(f"round {number + 1}: {case.label}: {sample.rate:,.0f}/s", file=sys.stderr)

    header = ["Case", "Calls/s", "Range", "Ratio", "p50 ms", "p99 ms", "RSS MB"]
    note = f"Medians of {options.rounds} rounds of {options.seconds} s."
    harness.print_table(options.binary, note, header, [row(case, samples, options.before) for case in samples])


if __name__ == "__main__":
    harness.run(main)
