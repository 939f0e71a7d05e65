"""What it costs that a write makes the cached reads of every replica stale: calls with `depends_on` and without."""

import argparse
import json
import re
import shutil
from pathlib import Path
from statistics import median

import harness
from harness import HERE, BenchmarkError, Server

# For each kind of call: the skill that it copies, and what that skill's manifest gains.
KINDS = {"Cache hit": ("add", "cache: 1h\n"), "Write": ("add_write", "idempotency: optional\n")}
SCRIPT = """
wrk.method, wrk.body = "POST", '{"skill": "%s", "arguments": {"a": 19, "b": 23}}'
wrk.headers["Content-Type"] = "application/json"
"""


def write_skills(directory: Path) -> None:
    for skill, keys in KINDS.values():
        for name, upstream in (skill, ""), (f"{skill}_upstream", f"depends_on: [of_{skill}]\n"):
            manifest = shutil.copytree(HERE / "skills" / skill, directory / "skills" / name) / "skill.yaml"
            manifest.write_text(manifest.read_text() + keys + upstream)
            (directory / f"{name}.lua").write_text(SCRIPT % name)


def rate(server: Server, script: Path, connections: int, seconds: int) -> float:
    flags = f"--threads 1 --connections {connections} --duration {seconds}s --timeout 10s"
    printed = harness.output("wrk", *flags.split(), "--script", script, f"{server.url}/invoke")
    found = re.search(r"Requests/sec: *([0-9.]+)", printed)
    if not found or "Non-2xx" in printed or "Socket errors" in printed:
        raise BenchmarkError(f"some calls failed: {printed}")
    return float(found[1])


def measure(server: Server, directory: Path, options: argparse.Namespace) -> list[list[str]]:
    rows = []
    for kind, (skill, keys) in KINDS.items():
        names = [skill, f"{skill}_upstream"]
        for name in names:
            *_, reply = (server.request("/invoke", {"skill": name, "arguments": {"a": 19, "b": 23}}) for _ in range(2))
            if reply["data"] != {"sum": 42} or reply["meta"]["cached"] != ("cache" in keys):
                raise BenchmarkError(f"{name} answered {json.dumps(reply)}")
        for connections in 1, 32:
            ratios = []
            for number in range(options.rounds):
                # Every other round runs backwards, so that a machine that drifts favours neither.
                order = reversed(names) if number % 2 else names
                rates = {name: rate(server, directory / f"{name}.lua", connections, options.seconds) for name in order}
                ratios.append(rates[names[1]] / rates[skill])
            rows.append([kind, str(connections), f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--seconds", type=harness.positive, default=3, help="length of one measurement")
    parser.add_argument("--rounds", type=harness.positive, default=5, help="measurements of each case")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where databases go: a real disk")
    options = parser.parse_args()
    rows: list[list[str]] = []
    with harness.postgres(options.scratch) as postgres:
        for engine, url in ("SQLite", None), ("Postgres", postgres.reset()):
            with harness.scratch(options.scratch) as directory:
                write_skills(directory)
                with harness.gateway(options.binary, directory, {"database_url": url}) as server:
                    rows += ([engine, *row] for row in measure(server, directory, options))
    header = ["Database", "Call", "Connections", "Calls/s with `depends_on`, over those without", "Range"]
    harness.print_table(options.binary, f"Medians of {options.rounds} rounds of {options.seconds} s.", header, rows)


if __name__ == "__main__":
    harness.run(main)
