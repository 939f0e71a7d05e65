"""Times a cold build of a checkout, and the cycle of editing one file, checking and testing.

It works on a copy of the files that git tracks, so the checkout and its `target` stay as they are.
"""

import argparse
import os
import resource
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import harness

CHECK = ["check", "--all-targets"]
# What is timed after each edit, in this order. The last is a filter that matches one quick test through HTTP.
CYCLE = [CHECK, ["test", "--lib", "--", "text::"], ["test", "--", "a_dropped_directory_is_listed"]]


def copy_checkout(checkout: Path, copy: Path) -> None:
    for name in harness.output("git", "ls-files", "-z", cwd=checkout).split("\0"):
        if (checkout / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / name, copy / name)


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_cargo(copy: Path, arguments: Sequence[str]) -> tuple[float, float]:
    """The seconds that passed, and the seconds of CPU."""
    # These would share a build directory or a compiler cache, or turn incremental builds off.
    unwanted = {"CARGO_TARGET_DIR", "CARGO_INCREMENTAL", "RUSTC_WRAPPER", "CI"}
    variables = {name: value for name, value in os.environ.items() if name not in unwanted}
    started, cpu_before = time.perf_counter(), cpu_seconds()
    harness.output("cargo", "--locked", *arguments, cwd=copy, env=variables)
    return time.perf_counter() - started, cpu_seconds() - cpu_before


def print_row(when: str, arguments: Sequence[str], times: Sequence[tuple[float, float]]) -> None:
    elapsed, cpu = (median(column) for column in zip(*times, strict=True))
    print(f"| {when} | `cargo {' '.join(arguments)}` | {elapsed:.1f} | {cpu:.1f} |", flush=True)


def time_debug_builds(copy: Path, edited: Path, rounds: int) -> None:
    build = ["test", "--no-run"]
    print_row("Cold", build, [time_cargo(copy, build)])
    print_row("First check", CHECK, [time_cargo(copy, CHECK)])
    original, cycles = edited.read_text(), []
    for number in range(rounds):
        # It is code and not a comment, so that the compiler has something to generate and to link.
        edited.write_text(f"{original}\n#[used]\nstatic EDIT: usize = {number};\n")
        cycles.append([time_cargo(copy, arguments) for arguments in CYCLE])
    for arguments, times in zip(CYCLE, zip(*cycles, strict=True), strict=True):
        print_row("After an edit", arguments, times)
    edited.write_text(original)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("checkout", type=Path, nargs="?", default=harness.HERE.parent, help="what to build")
    parser.add_argument("--edit", type=Path, default="src/call/mod.rs", help="the file to edit")
    parser.add_argument("--rounds", type=harness.positive, default=3, help="how many edits the medians are taken over")
    parser.add_argument("--release", action="store_true", help="also time a cold release build")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where the copy is built")
    options = parser.parse_args()
    with harness.scratch(options.scratch) as copy:
        copy_checkout(options.checkout, copy)
        time_cargo(copy, ["fetch"])
        print(f"{harness.output('cargo', '--version')}, on {os.cpu_count()} cores.\n")
        print("| When | Command | Seconds | CPU seconds |\n| --- | --- | --: | --: |")
        time_debug_builds(copy, copy / options.edit, options.rounds)
        if options.release:
            build = ["build", "--release"]
            print_row("Cold", build, [time_cargo(copy, build)])


if __name__ == "__main__":
    harness.run(main)
