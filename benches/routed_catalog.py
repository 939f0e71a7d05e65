"""Serves a data set's tools as skills, for the benchmarks of routing."""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import harness
from harness import BenchmarkError, Server

Json = dict[str, Any]
MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--model", default=MODEL, help="on the hub")
    parser.add_argument("--cache", type=Path, default="target/models", help="keeps the model and vectors between runs")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where skills and state go")


def lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


@contextmanager
def serving(options: argparse.Namespace, tools: Sequence[Json], model: str) -> Iterator[Server]:
    with harness.scratch(options.scratch) as directory:
        (directory / "skills").mkdir()
        for number, tool in enumerate(tools):
            manifest = {**tool, "readonly": True, "run": {"command": ["echo", "{}"]}}
            (directory / f"skills/{number}.yaml").write_text(json.dumps(manifest, ensure_ascii=False), encoding="utf-8")
        with serving_directory(options, directory, {"model": model}) as server:
            yield server


@contextmanager
def serving_directory(options: argparse.Namespace, directory: Path, routing: Json) -> Iterator[Server]:
    """A gateway for `directory`/skills, once it has loaded the model that the `routing` settings name."""
    routing = {"cache_dir": str(options.cache.resolve()), "preload": True, **routing}
    with harness.gateway(options.binary, directory, {"routing": routing, "scan": {"ready_timeout": 250}}) as server:
        skills = server.request("/skills")["skills"]
        if broken := [skill for skill in skills if skill["status"] != "ready"]:
            print(f"{len(broken)} did not load, and count as misses: {broken[0]}", file=sys.stderr)
        while routing["model"] != "none" and server.request("/route", {"query": "ready?"})["mode"] != "hybrid":
            if "cannot use the model" in server.log.read_text():
                raise BenchmarkError(server.log.read_text()[-1000:])
            time.sleep(1)
        yield server
