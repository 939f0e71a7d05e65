"""Start, restart, reload and idle cost of a gateway with many Python skills."""

import argparse
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import harness
from harness import BenchmarkError, Server

MANIFEST = """\
description: Looks up one item in warehouse {number}. Use when someone asks about that warehouse's stock.
parameters:
  type: object
  required: [sku]
  properties:
    sku: {{type: string, description: "A product code of warehouse {number}, such as A-100."}}
    limit: {{type: integer, minimum: 1, maximum: 100, default: 10, description: The most rows to return.}}
    order: {{enum: [newest, oldest], default: newest, description: Which rows come first.}}
readonly: true
"""
CODE = """\
import json


def run(params):
    return {{"warehouse": {number}, "edit": {edit}, "asked": json.dumps(params)}}
"""


@contextmanager
def started(options: argparse.Namespace, directory: Path, url: str | None) -> Iterator[tuple[Server, float]]:
    """A gateway, and the seconds from launching it until every skill was ready and one had answered."""
    launched = time.monotonic()
    with harness.gateway(options.binary, directory, {"database_url": url}) as server:

        def all_ready() -> bool:
            skills = server.request("/skills")["skills"]
            if broken := [skill for skill in skills if skill["status"] not in ("ready", "preparing")]:
                raise BenchmarkError(f"a skill did not load: {broken[0]}")
            return bool(sum(skill["status"] == "ready" for skill in skills) == options.skills)

        server.wait("every skill", all_ready)
        live_edit(server, options.skills - 1)
        yield server, time.monotonic() - launched


def live_edit(server: Server, number: int) -> int:
    """Calls a skill, and returns which edit of it answered."""
    try:
        reply = server.request("/invoke", {"skill": f"skill_{number}", "arguments": {"sku": "A-100"}})
    except OSError as error:
        raise BenchmarkError(f"a call of skill_{number} failed: {error}") from None
    if not reply["success"] or reply["data"]["warehouse"] != number:
        raise BenchmarkError(f"skill_{number} answered {reply}")
    return int(reply["data"]["edit"])


def write_code(directory: Path, number: int, edit: int) -> None:
    (directory / f"skills/skill_{number}/run.py").write_text(CODE.format(number=number, edit=edit))


def idle(server: Server, seconds: int) -> tuple[float, float]:
    """Memory in MB, and CPU as a percentage of one core."""
    time.sleep(min(seconds, 3))
    since, before = time.monotonic(), server.cpu_seconds()
    time.sleep(seconds)
    return server.rss_mb(), 100 * (server.cpu_seconds() - before) / (time.monotonic() - since)


def restart_with_samples(options: argparse.Namespace) -> float:
    with harness.scratch(options.scratch) as directory:
        shutil.copytree(harness.HERE.parent / "skills", directory / "skills")
        with harness.gateway(options.binary, directory, {}) as server:
            server.settle()
        launched = time.monotonic()
        with harness.gateway(options.binary, directory, {}) as server:
            seconds = time.monotonic() - launched
            if unready := [skill for skill in server.request("/skills")["skills"] if skill["status"] != "ready"]:
                raise BenchmarkError(f"a sample was not ready: {unready[0]}")
    return seconds


def measure(options: argparse.Namespace, url: str | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    with harness.scratch(options.scratch) as directory:
        for number in range(options.skills):
            skill = directory / f"skills/skill_{number}"
            skill.mkdir(parents=True)
            (skill / "skill.yaml").write_text(MANIFEST.format(number=number))
            write_code(directory, number, 0)

        with started(options, directory, url) as (server, figures["First start, s"]):
            figures["Idle memory, MB"], figures["Idle CPU, % of a core"] = idle(server, options.idle)

        with started(options, directory, url) as (server, figures["Restart, s"]):
            edited = options.skills // 2
            live_edit(server, edited)
            saved = time.monotonic()
            write_code(directory, edited, 1)
            server.wait("the edit", lambda: live_edit(server, edited) == 1, 60)
            figures["One edit live, s"] = time.monotonic() - saved
    return {**figures, "Restart with only the sample skills, on SQLite, s": restart_with_samples(options)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--skills", type=harness.positive, default=1000, help="how many to generate")
    parser.add_argument("--idle", type=harness.positive, default=20, help="seconds over which to measure idling")
    parser.add_argument("--rounds", type=harness.positive, default=3, help="each starts from nothing")
    parser.add_argument("--postgres", action="store_true", help="use a throwaway Postgres instead of SQLite")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where skills and state go: a real disk")
    options = parser.parse_args()
    harness.output(options.binary, "--version")

    rounds = []
    with ExitStack() as stack:
        database = stack.enter_context(harness.postgres(options.scratch)) if options.postgres else None
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            rounds.append(measure(options, database.reset() if database else None))

    series = {name: [figures[name] for figures in rounds] for name in rounds[0]}
    rows = [[name, f"{median(values):.2f}", f"{max(values):.2f}"] for name, values in series.items()]
    note = f"{options.skills:,} Python skills on {'Postgres' if database else 'SQLite'}, {options.rounds} rounds."
    harness.print_table(options.binary, note, ["Measure", "Median", "Worst"], rows)


if __name__ == "__main__":
    harness.run(main)
