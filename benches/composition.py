"""What a pipeline's step costs beside a direct call, and how near a fan-out comes to its ideal time."""

import argparse
import http.client
import json
import math
import shutil
import time
from pathlib import Path
from statistics import median

import harness
from harness import HERE, BenchmarkError

STEPS, ITEMS, READ_SECONDS, LIMITS = 10, 50, 0.1, (5, 10, 25)


def write_skills(skills: Path) -> None:
    def write(name: str, **keys: object) -> None:
        (skills / name).mkdir()
        (skills / name / "skill.yaml").write_text(json.dumps({"description": "For the benchmark.", **keys}))

    shutil.copytree(HERE / "skills/add", skills / "add")
    # Each step needs the one before, so none runs beside another.
    sums = ["0", *(f"s{n}.data.sum" for n in range(STEPS - 1))]
    inputs = [{"a": "{{ " + before + " }}", "b": 1} for before in sums]
    write(
        "chain",
        pipeline=[{"skill_id": "add", "output_alias": f"s{n}", "input_template": inputs[n]} for n in range(STEPS)],
    )
    for limit in LIMITS:
        write(f"slow_{limit}", readonly=True, concurrency=limit)
        (skills / f"slow_{limit}/run.py").write_text(f"import time\ndef run(params):\n    time.sleep({READ_SECONDS})\n")
        write(f"fan_{limit}", pipeline=[{"skill_id": f"slow_{limit}", "for_each": f"range({ITEMS})"}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the database goes: a real disk")
    options = parser.parse_args()

    with harness.scratch(options.scratch) as directory:
        write_skills(directory / "skills")
        with harness.gateway(options.binary, directory, {}) as server:
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))

            def timed(skill: str, arguments: object, expected: object) -> float:
                started = time.perf_counter()
                connection.request("POST", "/invoke", json.dumps({"skill": skill, "arguments": arguments}).encode())
                answer = connection.getresponse().read()
                elapsed = time.perf_counter() - started
                if json.loads(answer)["data"] != expected:
                    raise BenchmarkError(f"{skill} answered {answer[:500]!r}")
                return 1000 * elapsed

            pairs = [
                (timed("add", {"a": 1, "b": 1}, {"sum": 2}), timed("chain", {}, {"sum": STEPS})) for _ in range(500)
            ]
            direct, chain = (median(column) for column in zip(*pairs, strict=True))
            measured = [(f"One of {STEPS} steps, against a direct call", chain / STEPS, direct)]
            for limit in LIMITS:
                first, *warm = (timed(f"fan_{limit}", {}, [None] * ITEMS) for _ in range(6))
                ideal = 1000 * READ_SECONDS * math.ceil(ITEMS / limit)
                measured.append((f"{ITEMS} reads, {limit} at once, against the ideal", median(warm), ideal))
                measured.append(("The same with no worker started yet", first, ideal))
    rows = [[label, f"{ours:.2f}", f"{other:.2f}", f"{ours / other:.2f}"] for label, ours, other in measured]
    harness.print_table(options.binary, "Medians, on SQLite.", ["Measure", "ms", "Against, ms", "Ratio"], rows)


if __name__ == "__main__":
    harness.run(main)
