"""Calls per second, latency and memory under wrk, beside a FastAPI and Postgres baseline."""

import argparse
import json
import secrets
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import harness
from harness import HERE, BenchmarkError, Postgres, Server

WORKERS = 2
BASELINE_TABLE = """
    CREATE TABLE calls (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, started_at timestamptz NOT NULL DEFAULT now(),
        skill text NOT NULL, arguments jsonb NOT NULL, result jsonb NOT NULL, duration_ms float8 NOT NULL);
    CREATE INDEX ON calls (skill, started_at)
"""
RECORDS = "SELECT count(*) FROM invocations WHERE status = 'success' AND executed"


@dataclass(frozen=True)
class Case:
    label: str
    baseline: bool = False
    postgres: bool = False
    guards: bool = False
    write: bool = False
    connections: int = 32


CASES = {
    "baseline": Case("FastAPI baseline, Postgres", baseline=True, postgres=True),
    "sqlite": Case("SQLite, guards off"),
    "sqlite-guards": Case("SQLite, key and sandbox", guards=True),
    "postgres": Case("Postgres, guards off", postgres=True),
    "postgres-guards": Case("Postgres, key and sandbox", postgres=True, guards=True),
    "sqlite-write": Case("SQLite, keyed write", guards=True, write=True),
    "postgres-write": Case("Postgres, keyed write", postgres=True, guards=True, write=True),
    "baseline-latency": Case("FastAPI baseline, Postgres", baseline=True, postgres=True, connections=1),
    "sqlite-latency": Case("SQLite, key and sandbox", guards=True, connections=1),
    "postgres-latency": Case("Postgres, key and sandbox", postgres=True, guards=True, connections=1),
}


@dataclass
class Target:
    server: Server
    bearer: str
    count_records: Callable[[], int]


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
def baseline(directory: Path, database: Postgres) -> Iterator[Target]:
    url, port = database.reset(), harness.free_port()
    database.sql("bench", BASELINE_TABLE)
    flags = f"--port {port} --workers {WORKERS} --loop uvloop --http httptools --no-access-log --no-proxy-headers"
    command = [sys.executable, "-m", "uvicorn", "baseline:app", "--app-dir", str(HERE), *flags.split()]
    with harness.serve(command, port, directory, {"DATABASE_URL": url}) as server:
        server.wait("every worker", lambda: server.log.read_text().count("startup complete") == WORKERS, 60)
        yield Target(server, "", lambda: int(database.sql("bench", "SELECT count(*) FROM calls")))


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
        "skills": [str(HERE / "skills")],
        "database_url": url,
        "workers": {"per_skill": WORKERS},
        # `required`, so that a kernel without the sandbox cannot pass for one with it.
        "sandbox": {"mode": "required" if case.guards else "off"},
    }
    with harness.gateway(binary, directory, settings) as server:
        yield Target(server, bearer, count_records)


def load(target: Target, case: Case, seconds: int) -> Sample:
    call = ["add_write", target.bearer, secrets.token_hex(8)] if case.write else ["add", target.bearer, ""]
    flags = f"--threads 1 --connections {case.connections} --duration {seconds}s --timeout 10s"
    command = ["wrk", *flags.split(), "--script", str(HERE / "invoke.lua"), f"{target.server.url}/invoke", "--", *call]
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
        baseline(directory, database)
        if case.baseline and database
        else skillgate(options.binary, case, directory, database) as target,
    ):
        warm_up = load(target, case, options.warm_up)
        sample = load(target, case, options.seconds)
        replies, records = warm_up.replies + sample.replies, target.count_records()
    # Each time wrk stops, it abandons up to one call per connection, which may still be recorded.
    if not replies <= records <= replies + 2 * case.connections:
        raise BenchmarkError(f"{case.label}: {replies} replies, but {records} audit rows")
    return sample


def row(case: Case, samples: dict[Case, list[Sample]]) -> list[str]:
    own = samples[case]
    rates = [sample.rate for sample in own]
    peer = next((samples[peer] for peer in samples if peer.baseline and peer.connections == case.connections), None)
    return [
        case.label,
        str(case.connections),
        f"{median(rates):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{median(rates) / median(sample.rate for sample in peer):.2f}" if peer else "",
        f"{median(sample.p50_ms for sample in own):.2f}",
        f"{median(sample.p99_ms for sample in own):.2f}",
        f"{median(sample.rss_mb for sample in own):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help="what to run")
    parser.add_argument("--seconds", type=harness.positive, default=10, help="length of one measurement")
    parser.add_argument("--warm-up", type=harness.positive, default=2, help="seconds of load before each")
    parser.add_argument("--rounds", type=harness.positive, default=5, help="measurements of each case")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where databases go: a real disk")
    options = parser.parse_args()
    harness.output(options.binary, "--version")

    samples: dict[Case, list[Sample]] = {CASES[name]: [] for name in options.cases}
    with ExitStack() as stack:
        needs_postgres = any(case.postgres for case in samples)
        database = stack.enter_context(harness.postgres(options.scratch)) if needs_postgres else None
        for number in range(options.rounds):
            # Every other round runs backwards, so that a machine that drifts favours no case.
            for case in reversed(samples) if number % 2 else samples:
                sample = measure(case, options, database if case.postgres else None)
                samples[case].append(sample)
                print(f"round {number + 1}: {case.label} ({case.connections}): {sample.rate:,.0f}/s", file=sys.stderr)

    header = ["Case", "Connections", "Calls/s", "Range", "× baseline", "p50 ms", "p99 ms", "RSS MB"]
    note = f"Medians of {options.rounds} rounds of {options.seconds} s."
    harness.print_table(options.binary, note, header, [row(case, samples) for case in samples])


if __name__ == "__main__":
    harness.run(main)
