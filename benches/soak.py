"""Memory, descriptors and processes over a long run of mixed calls, with edits, crashes and timeouts among them."""

import argparse
import itertools
import shutil
import time
import urllib.error
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import harness
from harness import HERE, BenchmarkError, Server

CLIENTS = 8
PERIODS = 5
RECORD_BYTES = "SELECT pg_total_relation_size('invocations') / count(*) FROM invocations"
UNRULY = """import os, time
def run(params):
    if params["a"] % 2:
        os._exit(1)
    time.sleep(9)
"""


def client(server: Server, until: float) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    for number in itertools.count(1):
        if time.monotonic() > until:
            break
        skill = "unruly" if number % 499 == 0 else "shell" if number % 50 == 0 else ("add", "add_write")[number % 2]
        key = str(uuid.uuid4()) if skill == "add_write" else None
        call = {"skill": skill, "arguments": {"a": number, "b": 1}, "idempotency_key": key}
        try:
            outcomes["success" if server.request("/invoke", call)["success"] else "failed"] += 1
        except urllib.error.HTTPError:
            outcomes["provoked" if skill == "unruly" else "failed"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--seconds", type=harness.positive, default=900, help="length of the run")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the database goes")
    options = parser.parse_args()

    with harness.scratch(options.scratch) as directory, harness.postgres(options.scratch) as database:
        skills = Path(shutil.copytree(HERE / "skills", directory / "skills"))
        (skills / "shell.yaml").write_text("description: Echoes.\nreadonly: true\nrun: {command: [cat]}\n")
        (skills / "unruly").mkdir()
        (skills / "unruly/skill.yaml").write_text("description: Crashes or hangs.\ntimeout: 100ms\n")
        (skills / "unruly/run.py").write_text(UNRULY)
        settings = {"database_url": database.reset(), "retention": {"keys": "1m"}, "scan": {"keep_unused": "30s"}}
        with harness.gateway(options.binary, directory, settings) as server, ThreadPoolExecutor(CLIENTS) as pool:
            until, code = time.monotonic() + options.seconds, (skills / "add/run.py").read_text()
            clients = [pool.submit(client, server, until) for _ in range(CLIENTS)]
            samples = []
            for second in range(options.seconds):
                time.sleep(max(0, until - options.seconds + second - time.monotonic()))
                if second % 10 == 0:
                    (skills / "add/run.py").write_text(f"{code}# {second}\n")
                own, processes = server.process, len(server.process.children(recursive=True))
                samples.append((own.memory_info().rss / 1e6, server.rss_mb(), own.num_fds(), processes))
            outcomes = sum((done.result() for done in clients), Counter[str]())
        record_bytes = int(database.sql("bench", RECORD_BYTES))
    if outcomes["failed"]:
        raise BenchmarkError(f"calls failed: {dict(outcomes)}")

    length = len(samples) // PERIODS
    rows = []
    for start in range(0, length * PERIODS, length):
        medians = [f"{median(column):.0f}" for column in zip(*samples[start : start + length], strict=True)]
        rows.append([f"{start} to {start + length}", *medians])
    note = f"{outcomes['success']:,} successes and {outcomes['provoked']:,} provoked failures. Medians of each period."
    note += f" A record took {record_bytes:,} bytes of Postgres's disk, with its indexes."
    header = ["Seconds", "Gateway RSS MB", "With workers", "Descriptors", "Child processes"]
    harness.print_table(options.binary, note, header, rows)


if __name__ == "__main__":
    harness.run(main)
