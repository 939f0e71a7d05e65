"""Time and peak memory to load the largest definitions: OpenAPI documents, and manifests of dense YAML.

No skill is called, and every imported API points at loopback. For GitHub's document, run
`npm pack @octokit/openapi@24.0.0`, unpack it, and pass package/generated/api.github.com.json as --document.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import harness
from harness import BenchmarkError, Server

METHODS = {"get", "put", "post", "delete", "options", "head", "patch", "trace"}
MANIFEST_BYTES = 1024 * 1024
MANIFESTS_LOADED_AT_ONCE = 4


@dataclass
class Case:
    title: str
    skills: int
    # Puts the case's files in the directory of skills that it is given.
    write: Callable[[Path], None]


def entangled_document(operations: int, schemas: int) -> dict[str, object]:
    """Each schema refers to the next and to four others, so that every operation reaches all of them."""
    chance = random.Random(1)

    def reference(number: int) -> dict[str, str]:
        return {"$ref": f"#/components/schemas/Thing{number % schemas}"}

    def schema(number: int) -> dict[str, object]:
        texts = {f"text_{n}": {"type": "string", "description": f"Text {n} of thing {number}."} for n in range(30)}
        targets = [number + 1, *(chance.randrange(schemas) for _ in range(4))]
        links = {f"link_{n}": reference(target) for n, target in enumerate(targets)}
        return {"type": "object", "properties": {**texts, **links}}

    def operation(number: int) -> dict[str, object]:
        return {
            "operationId": f"create_{number}",
            "summary": f"Creates a thing in store {number}.",
            "requestBody": {"required": True, "content": {"application/json": {"schema": reference(number)}}},
            "responses": {"201": {"description": "The thing was created."}},
        }

    return {
        "openapi": "3.0.3",
        "info": {"title": "Things", "version": "1"},
        "paths": {f"/stores/{number}/things": {"post": operation(number)} for number in range(operations)},
        "components": {"schemas": {f"Thing{number}": schema(number) for number in range(schemas)}},
    }


def openapi_case(binary: Path, title: str, document: Path) -> Case:
    def write(skills: Path) -> None:
        flags = ["--name", "api", "--url", f"http://127.0.0.1:{harness.free_port()}", "--skills", str(skills)]
        harness.output(binary, "import", document, *flags, cwd=skills.parent)

    paths = json.loads(document.read_bytes())["paths"]
    operations = sum(len(METHODS.intersection(item)) for item in paths.values())
    return Case(f"{title}, {document.stat().st_size / 1e6:.1f} MB", operations, write)


def write_dense_manifests(count: int, skills: Path) -> None:
    """Fills each manifest to the default `limits.manifest` with one-key mappings, at four bytes for each."""
    head = "description: Echoes.\nreadonly: true\nrun: {command: [cat]}\nmetadata: {filler: ["
    text = head + "{a}," * ((MANIFEST_BYTES - len(head)) // 4 - 1) + "]}\n"
    for number in range(count):
        (skills / f"dense_{number}.yaml").write_text(text)


def wait_until_ready(server: Server, count: int) -> None:
    def all_ready() -> bool:
        skills = server.request("/skills")["skills"]
        if broken := [skill for skill in skills if skill["status"] not in ("ready", "preparing")]:
            raise BenchmarkError(f"a skill did not load: {str(broken[0])[:2000]}")
        return bool(sum(skill["status"] == "ready" for skill in skills) == count)

    server.wait(f"{count} skills", all_ready)


def measure(options: argparse.Namespace, case: Case, is_added: bool) -> tuple[float, float]:
    """Seconds until every skill is ready, and the peak in MB once their revisions are stored too."""
    with harness.scratch(options.scratch) as directory:
        skills, waiting = directory / "skills", directory / "waiting"
        skills.mkdir()
        waiting.mkdir()
        case.write(waiting if is_added else skills)
        started = time.monotonic()
        with harness.gateway(options.binary, directory, {}) as server:
            if is_added:
                started = time.monotonic()
                for path in list(waiting.iterdir()):
                    path.rename(skills / path.name)
            wait_until_ready(server, case.skills)
            seconds = time.monotonic() - started
            server.settle()
            return seconds, server.status_mb("VmHWM")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    parser.add_argument("--document", type=Path, help="a real OpenAPI document in JSON, to measure as well")
    parser.add_argument("--operations", type=harness.positive, default=1000, help="in the generated document")
    parser.add_argument("--schemas", type=harness.positive, default=300, help="in the generated document")
    parser.add_argument("--rounds", type=harness.positive, default=3, help="each starts from nothing")
    parser.add_argument("--scratch", type=Path, default="/var/tmp", help="where skills and state go: a real disk")
    options = parser.parse_args()

    rows = []
    with harness.scratch(options.scratch) as directory:
        generated = directory / "things.json"
        generated.write_text(json.dumps(entangled_document(options.operations, options.schemas)))
        documents = {options.document.name: options.document.resolve()} if options.document else {}
        documents[f"{options.schemas} schemas that refer to each other"] = generated
        cases = [openapi_case(options.binary, title, document) for title, document in documents.items()]
        for count in (1, MANIFESTS_LOADED_AT_ONCE):
            cases.append(Case(f"{count} × 1 MiB of dense YAML", count, partial(write_dense_manifests, count)))
        for case in cases:
            for when, is_added in ("At the start", False), ("While serving", True):
                seconds, peaks = zip(*(measure(options, case, is_added) for _ in range(options.rounds)), strict=True)
                figures = [f"{median(seconds):.1f}", f"{max(seconds):.1f}", f"{max(peaks):.0f}"]
                rows.append([case.title, f"{case.skills:,}", when, *figures])
    header = ["Definition", "Skills", "Loaded", "Median seconds", "Worst", "Highest peak MB"]
    harness.print_table(options.binary, f"{options.rounds} rounds, each on a new SQLite database.", header, rows)


if __name__ == "__main__":
    harness.run(main)
