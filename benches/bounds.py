"""Peak memory, time and disk for the costliest requests that the limits allow, at a usual size and at ten times it.

Each row has a gateway of its own with default settings. A small call is sent every 20 ms meanwhile, and must succeed.
"""

import argparse
import json
import re
import resource
import socket
import sys
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import harness
from harness import BenchmarkError, Server

KEY = "the-key-of-this-benchmark"
DEFAULTS = {name: {"default": 1} for name in "abcde"}
ROWS = "return {'rows': [{'n': 100000 + n % 900000} for n in range(params['bytes'] // 13)]}"
TEXT = "return str(params['id'] % 10) * params['bytes']"
COUNT = "return len(params['rows'])"


def rows_schema(**keywords: object) -> dict[str, object]:
    return {"parameters": {"type": "object", "properties": {"rows": {"type": "array", **keywords}}}}


SKILLS: dict[str, tuple[dict[str, object], str]] = {
    "small": ({}, "return 1"),
    "count": ({}, COUNT),
    "ten": (rows_schema(maxItems=10, items={"type": "object", "properties": DEFAULTS}), COUNT),
    "unique": (rows_schema(uniqueItems=True), COUNT),
    "lookahead": (rows_schema(items={"type": "string", "pattern": "^(?=(a+)+b)"}), COUNT),
    "secret": (rows_schema(items={"properties": {"pin": {"x-sensitive": True}}}), COUNT),
    "rows": ({"output": {"required": ["rows"]}}, ROWS),
    "cached": ({"cache": "10m"}, ROWS),
    "text": ({"calls_per_worker": 8}, TEXT),
    "cached_text": ({"cache": "10m"}, TEXT),
}

Request = tuple[str, bytes | None]


def send(server: Server, request: Request) -> tuple[str, bytes]:
    """The outcome, and the last bytes of the reply. The rest is read and dropped."""
    path, body = request
    try:
        with harness.DIRECT.open(urllib.request.Request(server.url + path, body), timeout=600) as reply:
            end, codes = b"", set()
            while piece := reply.read(1 << 20):
                codes.update(re.findall(rb'"error":{"code":"(\w+)"', end[-60:] + piece))
                end = (end + piece)[-600:]
            return "200" + "".join(f" with `{code.decode()}`" for code in sorted(codes)), end
    except urllib.error.HTTPError as error:
        if error.code == 503 and "retry-after" not in error.headers:
            raise BenchmarkError("a 503 has no Retry-After") from None
        return str(error.code), b""


def call(skill: str, **arguments: object) -> Request:
    return "/invoke", json.dumps({"skill": skill, "arguments": arguments}).encode()


def with_rows(skill: str, items: Sequence[str]) -> Request:
    return "/invoke", f'{{"skill":"{skill}","arguments":{{"rows":[{",".join(items)}]}}}}'.encode()


def turn(calls: Sequence[tuple[str, dict[str, object]]]) -> Request:
    blocks = [{"type": "tool_use", "id": f"c{n}", "name": it[0], "input": it[1]} for n, it in enumerate(calls)]
    return "/invoke?provider=anthropic", json.dumps(blocks).encode()


def pages(server: Server, scale: int) -> list[Request]:
    end = send(server, call("rows", bytes=1_500_000 * scale))[1]
    stored = end.split(b'"invocation_id":"')[1][:36].decode()
    page = {"invocation_id": stored, "pointer": "/rows"}
    return [turn([("skillgate_read_result", {**page, "offset": 1000 * n}) for n in range(32)])]


def searches(server: Server, scale: int) -> list[Request]:
    for request in bodies(server, scale):
        send(server, request)
    return [("/audit?skill=count", None), ("/ui/audit?skill=count", None)] * 8


def bodies(_: Server, scale: int) -> list[Request]:
    return [with_rows("count", ['{"name":123456}'] * 49_900 * scale)] * 8


@dataclass
class Case:
    """`title` gives the larger size, and `requests` makes a tenth of that for each unit of its scale."""

    title: str
    requests: Callable[[Server, int], list[Request]]
    # So many more connections send a head of 31 KB at the larger size, and stay open without ending it.
    long_heads: int = 0


CASES = {
    "objects": Case("8 bodies of 8 MB, with 998,000 values each", bodies),
    "dense": Case('8 bodies of 8 MiB of `{"a":1}`', lambda _, n: [with_rows("count", ['{"a":1}'] * 104_800 * n)] * 8),
    "nested": Case(
        "8 bodies of 999,000 objects, each inside the last",
        lambda _, n: [with_rows("count", ['{"a":' * 49 + "{}" + "}" * 49] * 1998 * n)] * 8,
    ),
    "empty": Case("2,500,000 `{}` under `maxItems: 10`", lambda _, n: [with_rows("ten", ["{}"] * 250_000 * n)]),
    "defaults": Case("990,000 `{}` under `maxItems: 10`", lambda _, n: [with_rows("ten", ["{}"] * 99_000 * n)]),
    "sensitive": Case(
        "8 bodies of 300,000 rows, with a sensitive field in 30,000",
        lambda _, n: (
            [with_rows("secret", [f'{{"pin":"p{k}"}}' for k in range(3000 * n)] + ['{"a":1}'] * 27_000 * n)] * 8
        ),
    ),
    "unique": Case(
        "2 calls with 300,000 long integers under `uniqueItems`",
        lambda _, n: [with_rows("unique", [str(10**24 + k) for k in range(30_000 * n)])] * 2,
    ),
    "pattern": Case(
        "2 calls with 1,000 unlucky strings under a lookahead",
        lambda _, n: [with_rows("lookahead", ['"' + "a" * 40 + '"'] * 100 * n)] * 2,
    ),
    "unknown": Case("32 refused calls of 8 MB", lambda _, n: [call("nothing", text="x" * 800_000 * n)] * 32),
    "hits": Case("A turn of 64 cache hits on 2 MB", lambda _, n: [turn([("cached", {"bytes": 200_000 * n})] * 64)]),
    "pairs": Case(
        "A turn of 56 cached results of 15 MB, each asked for twice",
        lambda _, n: [turn([("cached_text", {"id": k // 2, "bytes": 1_500_000 * n}) for k in range(112)])],
    ),
    "pages": Case("A turn of 32 pages of 15 MB", pages),
    "results": Case("64 results of 15 MB", lambda _, n: [call("text", id=k, bytes=1_500_000 * n) for k in range(64)]),
    "turn": Case(
        "A turn of 64 results of 15 MB",
        lambda _, n: [turn([("text", {"id": k, "bytes": 1_500_000 * n}) for k in range(64)])],
    ),
    "searches": Case("16 searches over records of 8 MB", searches),
}


def mixed(server: Server, scale: int) -> list[Request]:
    names = ["objects", "nested", "sensitive", "unknown", "hits", "pages", "results", "searches"]
    return [request for name in names for request in CASES[name].requests(server, scale)]


CASES["mixed"] = Case("Eight of the above at once", mixed)
CASES["connections"] = Case("The same, beside 3,900 connections with long heads", mixed, long_heads=3900)


def measure(options: argparse.Namespace, case: Case, scale: int, postgres: harness.Postgres | None) -> list[str]:
    with harness.scratch(options.scratch) as directory:
        for name, (keys, code) in SKILLS.items():
            (directory / "skills" / name).mkdir(parents=True)
            manifest = {"description": "A benchmark's skill.", "readonly": True, **keys}
            (directory / "skills" / name / "skill.yaml").write_text(json.dumps(manifest))
            (directory / "skills" / name / "run.py").write_text(f"def run(params):\n    {code}\n")

        def stored_mb() -> float:
            if postgres:
                return int(postgres.sql("bench", "SELECT pg_database_size('bench')")) / 1e6
            return sum(file.stat().st_size for file in directory.glob(".skillgate/skillgate.db*")) / 1e6

        routing = {"cache_dir": str(options.model.resolve())} if options.model else {}
        settings = {"database_url": postgres and postgres.reset(), "routing": routing, "admin_key": KEY}
        with harness.gateway(options.binary, directory, settings) as server:
            while options.model and server.request("/route", {"query": "ready?"})["mode"] != "hybrid":
                time.sleep(1)
            send(server, call("small"))
            idle, requests = server.status_mb("VmRSS"), case.requests(server, scale)
            stored, waits, is_done = stored_mb(), [0.0], threading.Event()

            def call_small() -> None:
                while not is_done.wait(0.02):
                    started = time.perf_counter()
                    if (outcome := send(server, call("small"))[0]) != "200":
                        raise BenchmarkError(f"a small call got {outcome} during: {case.title}")
                    waits.append(time.perf_counter() - started)

            with ThreadPoolExecutor(len(requests) + 1) as threads, ExitStack() as connections:
                host, port = server.url.removeprefix("http://").split(":")
                for _ in range(case.long_heads * scale // 10):
                    connection = connections.enter_context(socket.create_connection((host, int(port))))
                    connection.sendall(b"POST /invoke HTTP/1.1\r\nHost: localhost\r\nCookie: " + b"x" * 31_000)
                small, started = threads.submit(call_small), time.perf_counter()
                try:
                    outcomes = Counter(outcome for outcome, _ in threads.map(lambda it: send(server, it), requests))
                finally:
                    is_done.set()
                elapsed = time.perf_counter() - started
                small.result()
            time.sleep(3)
            figures = (server.status_mb("VmHWM"), server.status_mb("VmRSS") - idle, stored_mb() - stored)
            answers = ", ".join(f"{count} × {outcome}" for outcome, count in sorted(outcomes.items()))
            return [answers, f"{elapsed:.2f}", f"{1000 * max(waits):.0f}", *(f"{it:.0f}" for it in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help="the rows to measure")
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the database goes: a real disk")
    parser.add_argument("--postgres", action="store_true", help="use Postgres in place of SQLite")
    parser.add_argument("--model", type=Path, metavar="CACHE", help="load the routing model first, kept in this folder")
    options = parser.parse_args()
    harness.DIRECT.addheaders = [("Authorization", f"Bearer {KEY}")]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def table(postgres: harness.Postgres | None) -> list[list[str]]:
        rows = []
        for name in options.cases:
            for title, scale in ((CASES[name].title, 10), ("↳ a tenth of the size", 1)):
                rows.append([title, *measure(options, CASES[name], scale, postgres)])
                print(name, *rows[-1][1:], sep="  ", file=sys.stderr)
        return rows

    if options.postgres:
        with harness.postgres(options.scratch) as postgres:
            rows = table(postgres)
    else:
        rows = table(None)
    header = ["Requests", "Answers", "Seconds", "Slowest small call, ms", "Peak MB", "MB over idle after", "Disk MB"]
    harness.print_table(options.binary, f"One run, on {'Postgres' if options.postgres else 'SQLite'}.", header, rows)


if __name__ == "__main__":
    harness.run(main)
