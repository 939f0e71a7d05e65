"""How long a large file takes to upload, use and download, and what that costs in memory and for small calls."""

import argparse
import hashlib
import http.client
import json
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import harness
from harness import HERE, BenchmarkError

COPY = "def run(params, context):\n    return context.attach(params['doc'])\n"
STEPS = ("Write and sync it on the same disk", "Upload", "A skill gets it and attaches it again", "Download")


def send(server: harness.Server, method: str, path: str, body: bytes | None = None) -> bytes:
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(method, path, body)
    reply = connection.getresponse()
    content = reply.read()
    if reply.status >= 300:
        raise BenchmarkError(f"{path} answered {content[:500]!r}")
    return content


def one_round(server: harness.Server, directory: Path, content: bytes) -> list[float]:
    """The seconds that each of `STEPS` takes."""
    marks = [time.perf_counter()]
    with (directory / "plain").open("wb") as plain:
        plain.write(content)
        os.fsync(plain.fileno())
    marks.append(time.perf_counter())
    uploaded = json.loads(send(server, "POST", "/files?name=a.bin", content))
    marks.append(time.perf_counter())
    copy = server.request("/invoke", {"skill": "copy", "arguments": {"doc": uploaded["id"]}})["data"]
    marks.append(time.perf_counter())
    downloaded = send(server, "GET", copy["url"])
    marks.append(time.perf_counter())
    if downloaded != content or copy["sha256"] != hashlib.sha256(content).hexdigest():
        raise BenchmarkError("the file came back changed")
    return [after - before for before, after in pairwise(marks)]


def small_calls(server: harness.Server, is_done: Callable[[], bool]) -> list[float]:
    """The milliseconds of calls that are made 20 ms apart, shortest first."""
    times = []
    while not is_done():
        started = time.perf_counter()
        server.request("/invoke", {"skill": "add", "arguments": {"a": 1, "b": 2}})
        times.append(1000 * (time.perf_counter() - started))
        time.sleep(0.02)
    return sorted(times)


def measure(options: argparse.Namespace, database_url: str | None) -> list[str]:
    content = os.urandom(options.mib << 20)
    with harness.scratch(options.scratch) as directory:
        shutil.copytree(HERE / "skills/add", directory / "skills/add")
        (directory / "skills/copy").mkdir()
        (directory / "skills/copy/run.py").write_text(COPY)
        manifest = {"description": "Copies a file.", "readonly": True, "parameters": {"doc": {"type": "file"}}}
        (directory / "skills/copy/skill.yaml").write_text(json.dumps(manifest))
        with harness.gateway(options.binary, directory, {"database_url": database_url}) as server:
            server.settle()
            idle_mb = server.status_mb("VmHWM")
            with ThreadPoolExecutor() as pool:
                rounds = pool.submit(lambda: [one_round(server, directory, content) for _ in range(options.rounds)])
                waits = small_calls(server, rounds.done)
            plain, *others = (median(column) for column in zip(*rounds.result(), strict=True))
            return [
                f"{plain:.2f} s",
                *(f"{seconds:.2f} s ({seconds / plain:.1f} times)" for seconds in others),
                f"{idle_mb:.0f} and {server.status_mb('VmHWM'):.0f} MB",
                f"{median(waits):.0f} and {waits[len(waits) * 99 // 100]:.0f} ms",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the database goes: a real disk")
    parser.add_argument("--mib", type=harness.positive, default=60, help="the file's size")
    parser.add_argument("--rounds", type=harness.positive, default=5)
    options = parser.parse_args()

    on_sqlite = measure(options, None)
    with harness.postgres(options.scratch) as postgres:
        on_postgres = measure(options, postgres.reset())
    labels = [*STEPS, "The gateway's memory, idle and at its peak", "A small call meanwhile, median and p99"]
    rows = list(zip(labels, on_sqlite, on_postgres, strict=True))
    note = f"A file of {options.mib} MiB, medians of {options.rounds} rounds."
    harness.print_table(options.binary, note, ["Measure", "SQLite", "Postgres"], rows)


if __name__ == "__main__":
    harness.run(main)
