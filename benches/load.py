"""Calls per second, latency and memory under wrk, beside a FastAPI and Postgres baseline, FastMCP and MCP Toolbox."""

import argparse
import json
import resource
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

import harness
import peers
from cases import CASES, Case
from harness import HERE, BenchmarkError, Postgres, Server

RECORDS = "SELECT count(*) FROM invocations WHERE status = 'success' AND executed"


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
    pss_mb: float
    # The first counts the server and its workers. The second counts wrk and Postgres as well.
    server_cpu_seconds: float
    machine_cpu_seconds: float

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
        elif case.server in ("fastmcp-proxy", "fastmcp-proxy-kept"):
            proxied, keeps_session = stack.enter_context(peers.fastmcp(directory)), case.server.endswith("kept")
            yield Target(stack.enter_context(peers.fastmcp_proxy(directory, proxied, keeps_session)))
        else:
            write_skills(directory / "skills", upstream.url, case.more_skills)
            if case.skill.startswith("proxied__"):
                source = {"mcp": {"url": f"{stack.enter_context(peers.fastmcp(directory)).url}/mcp"}}
                manifest = {"from": source, "expose": {"add": {"readonly": True}}}
                (directory / "skills/proxied.yaml").write_text(json.dumps(manifest))
            # A collection makes the gateway install pydantic, so only its own cases have it.
            if case.skill.startswith("sums:"):
                shutil.copytree(HERE / "sums", directory / "skills/sums")
            yield stack.enter_context(skillgate(binary, case, directory, database))


def write_skills(skills: Path, upstream_url: str, more: int) -> None:
    shutil.copytree(HERE / "skills", skills)
    serial = shutil.copytree(skills / "add_write", skills / "add_serial") / "skill.yaml"
    serial.write_text(serial.read_text().replace("concurrency: 64", ""))
    request = {"method": "GET", "url": f"{upstream_url}/add", "query": {"a": "{{ params.a }}", "b": "{{ params.b }}"}}
    manifest = f"{(skills / 'add/skill.yaml').read_text()}run: {json.dumps({'http': request})}\n"
    for name in ("add_http", *(f"other_{number}" for number in range(more))):
        (skills / f"{name}.yaml").write_text(manifest)


def rules(case: Case) -> dict[str, object]:
    """Only the settings that the case has, so that a build from before there were rules can run the others."""
    settings: dict[str, object] = {}
    if case.policies_on:
        conditions = [f"params.a > {1000 + n}" if n % 2 else f"context.on_behalf_of == 'user-{n}'" for n in range(10)]
        settings["policies"] = [
            {"name": f"policy-{n}", "skills": case.policies_on, "when": when, "then": "deny"}
            for n, when in enumerate(conditions)
        ]
    if case.budget_on:
        budget = {"name": "budget", "skills": case.budget_on, "sum": "params.a", "max": 10**12, "every": "24h"}
        settings["budgets"] = [budget]
    return settings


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
        # `required`, so that a kernel without the sandbox cannot pass for one with it.
        "sandbox": {"mode": "required" if case.guards else "off"},
        **rules(case),
    }
    with harness.gateway(binary, directory, settings) as server:
        if case.more_skills:
            server.settle()
        yield Target(server, bearer, count_records)


def load(target: Target, case: Case, seconds: int) -> Sample:
    call = [case.request, case.skill, target.bearer, secrets.token_hex(8) if case.is_keyed else ""]
    url = target.server.url + case.path
    flags = f"--threads 1 --connections {case.connections} --duration {seconds}s --timeout 10s"
    command = ["wrk", *flags.split(), "--script", str(HERE / "invoke.lua"), url, "--", *call]
    server_before, machine_before = target.server.cpu_seconds(), harness.machine_cpu_seconds()
    try:
        wrk = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    except FileNotFoundError:
        raise BenchmarkError("wrk was not found; install it first") from None
    time.sleep(seconds * 0.75)
    rss_mb, pss_mb = target.server.rss_mb(), target.server.pss_mb()
    while wrk.poll() is None:
        time.sleep(0.25)
        rss_mb = max(rss_mb, target.server.rss_mb())
    printed, complaint = wrk.communicate()
    if wrk.returncode != 0:
        raise BenchmarkError(f"wrk failed: {complaint}")
    figures = json.loads(printed.splitlines()[-1])
    if (failed := figures.pop("failed")) or not figures["replies"]:
        raise BenchmarkError(f"{case.label}: {figures['replies']} replies and {failed} failures. {complaint}")
    return Sample(
        **figures,
        rss_mb=rss_mb,
        pss_mb=pss_mb,
        server_cpu_seconds=target.server.cpu_seconds() - server_before,
        machine_cpu_seconds=harness.machine_cpu_seconds() - machine_before,
    )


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
        case.settings,
        f"{case.connections:,}",
        f"{median(rates):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{median(rates) / median(sample.rate for sample in peer):.2f} × `{against}`" if peer else "",
        f"{case.target:g}" if case.target and not before else "",
        f"{median(sample.p50_ms for sample in own):.1f}",
        f"{median(sample.p99_ms for sample in own):.1f}",
        f"{median(sample.rss_mb for sample in own):.0f}",
        f"{median(sample.pss_mb for sample in own):.0f}",
        f"{median(1e6 * sample.server_cpu_seconds / sample.replies for sample in own):.0f}",
        f"{median(1e6 * sample.machine_cpu_seconds / sample.replies for sample in own):.0f}",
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
    # wrk and the peers inherit this limit, and its usual value of 1,024 is too low for as many connections.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))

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

    header = ["Case", "Settings", "Connections", "Calls/s", "Range", "Ratio", "Target"]
    header += ["p50 ms", "p99 ms", "RSS MB", "PSS MB", "Server µs", "Machine µs"]
    note = f"Medians of {options.rounds} rounds of {options.seconds} s."
    harness.print_table(options.binary, note, header, [row(case, samples, options.before) for case in samples])


if __name__ == "__main__":
    harness.run(main)
