"""Sends recorded calls to echo skills in every provider's format, and checks that their values arrive intact.

Each line of the data file is {"tool": {"description", "parameters"}, "arguments"}.
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
from harness import BenchmarkError

Json = dict[str, Any]

CALLS: dict[str, Callable[[str, Json], Json]] = {
    "openai": lambda name, sent: {"id": "c", "function": {"name": name, "arguments": json.dumps(sent)}},
    "openai-responses": lambda name, sent: {
        "type": "function_call",
        "call_id": "c",
        "name": name,
        "arguments": json.dumps(sent),
    },
    "anthropic": lambda name, sent: {"type": "tool_use", "id": "c", "name": name, "input": sent},
    "gemini": lambda name, sent: {"functionCall": {"name": name, "args": sent}},
    "bedrock": lambda name, sent: {"toolUse": {"toolUseId": "c", "name": name, "input": sent}},
    "mcp": lambda name, sent: {"name": name, "arguments": sent},
}


def is_intact(sent: object, got: object) -> bool:
    """Defaults may have been added."""
    if isinstance(sent, dict) and isinstance(got, dict):
        return all(key in got and is_intact(value, got[key]) for key, value in sent.items())
    if isinstance(sent, list) and isinstance(got, list):
        return len(sent) == len(got) and all(map(is_intact, sent, got))
    return sent == got and isinstance(sent, bool) == isinstance(got, bool)


def as_strings(row: Json) -> Json:
    """With each value that the schema types as something else sent as text."""
    properties = row["tool"]["parameters"].get("properties", {})
    typed = {key for key, schema in properties.items() if schema.get("type", "string") != "string"}
    return {key: json.dumps(value) if key in typed else value for key, value in row["arguments"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--binary", type=harness.binary_path, default="target/release/skillgate", help="the gateway")
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8-sig").splitlines() if line.strip()]

    counts: Counter[tuple[str, str]] = Counter()
    with harness.scratch(Path("/var/tmp")) as directory:
        (directory / "skills").mkdir()
        for number, row in enumerate(rows):
            # Wrapped, so that an argument named `success` is not taken for an envelope.
            echo = {"command": ["sh", "-c", "echo [; cat; echo ]"]}
            manifest = json.dumps(
                {**row["tool"], "name": f"t{number}", "readonly": True, "run": echo}, ensure_ascii=False
            )
            (directory / f"skills/t{number}.yaml").write_text(manifest, encoding="utf-8")
        with harness.gateway(options.binary, directory, {}) as server:
            for provider, call in CALLS.items():
                for number, row in enumerate(rows):
                    listed = server.request(f"/tools?provider={provider}&strict=true&builtins=false&names=t{number}")
                    counts[provider, "Listed"] += len(listed["tools"])
                    for form, sent in ("Intact", row["arguments"]), ("Intact from strings", as_strings(row)):
                        (result,) = server.request(f"/invoke?provider={provider}", call(f"t{number}", sent))["results"]
                        if result["success"] and is_intact([row["arguments"]], result["data"]):
                            counts[provider, form] += 1
                        else:
                            print(
                                f"{provider}, line {number + 1}: sent {sent}, got {result['error'] or result['data']}"
                            )

    forms = ["Listed", "Intact", "Intact from strings"]
    table = [[provider, *(str(counts[provider, form]) for form in forms)] for provider in CALLS]
    harness.print_table(options.binary, f"{len(rows)} calls.", ["Provider", *forms], table)
    if counts.total() != len(rows) * len(CALLS) * len(forms):
        raise BenchmarkError("not every call arrived intact")


if __name__ == "__main__":
    harness.run(main)
