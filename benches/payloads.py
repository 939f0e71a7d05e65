"""Time and memory of one call with a large argument or result, at two sizes."""

import argparse
import time
from pathlib import Path
from statistics import median

import harness
from harness import BenchmarkError

CODE = 'def run(params):\n    return {"got": len(params["rows"]), "rows": [{"text": "x" * 88}] * params["give"]}\n'
ROWS_PER_MB = 10_000


def peak_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3


def measure(options: argparse.Namespace, sent: int, given: int) -> list[str]:
    with harness.scratch(options.scratch) as directory:
        (directory / "skills/big").mkdir(parents=True)
        (directory / "skills/big/skill.yaml").write_text("description: Takes and gives rows.\nreadonly: true\n")
        (directory / "skills/big/run.py").write_text(CODE)
        with harness.gateway(options.binary, directory, {"limits": {"request_body": "16 MiB"}}) as server:

            def call(sent: int, given: int) -> float:
                arguments = {"rows": [{"text": "x" * 86}] * sent, "give": given}
                started = time.perf_counter()
                data = server.request("/invoke", {"skill": "big", "arguments": arguments})["data"]
                if (data["got"], len(data["rows"])) != (sent, given):
                    raise BenchmarkError("the reply is wrong")
                return 1000 * (time.perf_counter() - started)

            call(0, 0)
            before = peak_mb(server.process.pid)
            elapsed = median(call(sent * ROWS_PER_MB, given * ROWS_PER_MB) for _ in range(5))
            return [f"{elapsed:.0f}", f"{peak_mb(server.process.pid) - before:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the database goes: a real disk")
    options = parser.parse_args()
    rows = [[f"A {size} MB argument", *measure(options, size, 0)] for size in (1, 10)]
    rows += [[f"A {size} MB result", *measure(options, 0, size)] for size in (1, 10)]
    harness.print_table(options.binary, "Medians of 5, on SQLite.", ["Call", "ms", "Added peak RSS, MB"], rows)


if __name__ == "__main__":
    harness.run(main)
