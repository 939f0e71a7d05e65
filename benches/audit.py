"""Searches and exports of an audit log with millions of records, on either store."""

import argparse
import random
import shutil
import sqlite3
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import harness
import load
from cases import CASES
from harness import BenchmarkError, Server

DAY_MS = 86_400_000
DAYS, SKILLS, CALLERS, CALLS_PER_CONVERSATION, PAGE = 30, 50, 20, 10, 100
COLUMNS = """id, started_at, skill, version, revision, caller, project, conversation_id, replica, status, executed,
    cached, in_doubt, attempts, duration_ms, result_is_digest, arguments, result"""
# Record `n` starts at `ms`. Skill 0 gets every third call, as the busiest skill of a real log does.
VALUES = f"""'skill_' || CASE WHEN n % 3 = 0 THEN 0 ELSE n % {SKILLS} END, '1.0.0', '0123456789abcdef',
    'caller_' || (n / 7 % {CALLERS}), 'default', 'chat-' || (n / {CALLS_PER_CONVERSATION}), 'replica', 'success', TRUE,
    FALSE, FALSE, 1, 1.5 + n % 40, FALSE"""
ARGUMENTS = """'{"order":"' || n || '","store":"shanghai","quantity":2}'"""
RESULT = """'{"order":"' || n || '","state":"shipped","items":[{"sku":"A-100","left":19}]}'"""
SQLITE = f"""
    WITH RECURSIVE calls(n, ms) AS (
        SELECT 0, {{first}} UNION ALL SELECT n + 1, ms + {{step}} FROM calls WHERE n + 1 < {{count}})
    INSERT INTO invocations ({COLUMNS})
    SELECT printf('%08x-%04x-7000-8000-%012x', ms >> 16, ms & 65535, n),
        strftime('%Y-%m-%dT%H:%M:%fZ', ms / 1000.0, 'unixepoch'), {VALUES}, {{arguments}}, {{result}} FROM calls"""
POSTGRES = f"""
    INSERT INTO invocations ({COLUMNS}, arguments_exact, result_exact)
    SELECT (lpad(to_hex(ms), 12, '0') || '70008000' || lpad(to_hex(n), 12, '0'))::uuid, to_timestamp(ms / 1000.0),
        {VALUES}, ({{arguments}})::jsonb, ({{result}})::jsonb, {{arguments}}, {{result}}
    FROM generate_series(0::bigint, {{count}} - 1) n, LATERAL (SELECT {{first}} + n * {{step}} AS ms) times"""


class Log:
    """Records spread evenly over the last 30 days."""

    def __init__(self, count: int) -> None:
        self.count, self.step = count, DAYS * DAY_MS // count
        self.first = int(time.time() * 1000) - DAYS * DAY_MS

    def insert(self, template: str) -> str:
        return template.format(first=self.first, step=self.step, count=self.count, arguments=ARGUMENTS, result=RESULT)

    def time(self, number: int, later_ms: int = 0) -> str:
        return datetime.fromtimestamp((self.first + number * self.step + later_ms) / 1000, UTC).isoformat()


def address(**query: object) -> str:
    return "/audit?" + urllib.parse.urlencode(query)


def searches(server: Server, log: Log) -> Iterator[tuple[str, Callable[[int], str], int]]:
    """Each kind of search: its address when aimed at a record's number, and how many records it must find."""

    def deep(number: int, **query: object) -> str:
        cursor = server.request(address(until=log.time(number), limit=1, **query))["next_cursor"]
        return address(cursor=cursor, limit=PAGE, **query)

    def by_argument(number: int) -> str:
        number -= number % 3
        day = {"since": log.time(number, -DAY_MS // 2), "until": log.time(number, DAY_MS // 2)}
        return address(skill="skill_0", **day, **{"arg.order": number})

    yield "Page by skill, ms", lambda number: deep(number, skill=f"skill_{number % SKILLS}"), PAGE
    yield "Page by caller, ms", lambda number: deep(number, caller=f"caller_{number % CALLERS}"), PAGE
    yield "Page by time, ms", lambda number: address(until=log.time(number), limit=PAGE), PAGE
    size = CALLS_PER_CONVERSATION
    yield "A conversation, ms", lambda number: address(conversation_id=f"chat-{number // size}"), size
    yield "An argument in the busiest skill's day, ms", by_argument, 1


def export(server: Server, path: str, expected: int) -> tuple[float, float]:
    """Seconds, and the most memory in MB that the gateway used meanwhile."""
    began, lines, peak = time.monotonic(), 0, 0
    with harness.DIRECT.open(server.url + path, timeout=60) as reply:
        while chunk := reply.read(4 << 20):
            lines += chunk.count(b"\n")
            peak = max(peak, server.process.memory_info().rss)
    if lines != expected:
        raise BenchmarkError(f"the export has {lines} records of {expected}")
    return time.monotonic() - began, peak / 1e6


def rate_against(full: Server, empty: Server) -> float:
    """The two take turns, so that a machine that drifts favours neither."""

    def rate(server: Server) -> float:
        return load.load(load.Target(server), CASES["unguarded"], 3).rate

    return median(rate(full) / rate(empty) for _ in range(7))


def start(options: argparse.Namespace, directory: Path, url: str | None) -> AbstractContextManager[Server]:
    shutil.copytree(harness.HERE / "skills", directory / "skills", dirs_exist_ok=True)
    return harness.gateway(options.binary, directory, {"database_url": url, "workers": {"per_skill": 2}})


def measure(server: Server, log: Log, options: argparse.Namespace) -> Iterator[list[str]]:
    depths = random.Random(1)
    for name, aim, expected in searches(server, log):
        times = []
        for _ in range(options.searches):
            path = aim(depths.randrange(log.count // 10, log.count - CALLS_PER_CONVERSATION))
            began = time.monotonic()
            found = len(server.request(path)["items"])
            times.append(1000 * (time.monotonic() - began))
            if found != expected:
                raise BenchmarkError(f"{path} found {found} records of {expected}")
        yield [name, f"{median(times):.1f}", f"{max(times):.1f}"]
    for count in (log.count // 100, log.count // 5):
        seconds, peak = export(server, address(format="jsonl", until=log.time(count)), count)
        yield [f"Memory in an export of {count:,} ({seconds:.0f} s), MB", "", f"{peak:.0f}"]
    began = time.monotonic()
    server.request("/audit/stats?since=2d&until=1d")
    yield [f"Statistics of a day's {log.count // DAYS:,}, ms", "", f"{1000 * (time.monotonic() - began):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--records", type=harness.positive, default=5_000_000, help="how many; 200,000 at least")
    parser.add_argument("--searches", type=harness.positive, default=30, help="of each kind, at random depths")
    parser.add_argument("--postgres", action="store_true", help="use a throwaway Postgres instead of SQLite")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the database goes: a real disk")
    options = parser.parse_args()

    log = Log(options.records)
    with ExitStack() as stack:
        directory = stack.enter_context(harness.scratch(options.scratch))
        database = stack.enter_context(harness.postgres(options.scratch)) if options.postgres else None
        url = database.reset() if database else None
        with start(options, directory, url):
            print("the tables exist; filling the log", file=sys.stderr)
        if database:
            database.sql("bench", log.insert(POSTGRES))
            # Autovacuum would have done this while such a log grew.
            database.sql("bench", "VACUUM ANALYZE invocations")
            database.sql("bench", "CHECKPOINT")
        else:
            with closing(sqlite3.connect(directory / ".skillgate/skillgate.db")) as file, file:
                file.execute(log.insert(SQLITE))
        server = stack.enter_context(start(options, directory, url))
        rows = list(measure(server, log, options))
        empty = stack.enter_context(start(options, directory / "empty", database.reset("empty") if database else None))
        rows.append(["Calls per second, against an empty log's", f"{rate_against(server, empty):.2f}", ""])
    note = f"{log.count:,} records on {'Postgres' if database else 'SQLite'}."
    harness.print_table(options.binary, note, ["Measure", "Median", "Worst"], rows)


if __name__ == "__main__":
    harness.run(main)
