"""How much the patch of `skillgate improve` helps on requests that it has not seen.

SET and UNKNOWN are as for learning.py. Past requests are routed and called, with feedback on each wrong first choice.
The set's queries are then routed before and after the patch, by gateways that have learned nothing from traffic. Half
of the unknown requests are in the log, and the other half are scored.
"""

import argparse
import json
import re
import resource
import shutil
from pathlib import Path
from statistics import mean

import harness
from harness import BenchmarkError, Server
from learning import first_five
from routed_catalog import Json, add_options, lines, serving_directory


def write_skills(skills: Path, tools: list[Json]) -> None:
    """Each skill has a directory, since a single-file skill has no `evals.yaml` for the proposed cases."""
    for number, tool in enumerate(tools):
        name, description = (json.dumps(tool[key], ensure_ascii=False) for key in ("name", "description"))
        manifest = f"name: {name}\ndescription: {description}\nreadonly: true\nrun: {{command: [echo, '1']}}\n"
        (skills / str(number)).mkdir(parents=True)
        (skills / f"{number}/skill.yaml").write_text(manifest, encoding="utf-8")


def play(server: Server, traffic: list[Json], unknown: list[Json]) -> None:
    for number, request in enumerate(traffic):
        conversation, right = {"X-Conversation-Id": f"c{number}"}, request["expect"][0]
        candidates = server.request("/route", {"query": request["query"], "limit": 1}, conversation)["candidates"]
        chosen = candidates[0]["skill"] if candidates else right
        call = server.request("/invoke", {"skill": chosen}, conversation)["meta"]["invocation_id"]
        if chosen != right:
            server.request(f"/invocations/{call}/feedback", {"expected_skill": right})
    for request in unknown:
        server.request("/route", {"query": request["query"]})


def score(server: Server, queries: list[Json], unknown: list[Json]) -> list[str]:
    hits = [[skill in case["expect"] for skill in first_five(server, case["query"])] for case in queries]
    recalls = [f"{100 * mean(any(hit[:depth]) for hit in hits):.1f}" for depth in (1, 5)]
    accepted = sum(server.request("/route", {"query": case["query"]})["decision"] == "match" for case in unknown)
    return [*recalls, str(accepted)]


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def propose(binary: Path, server: Server, directory: Path, model: str) -> tuple[str, float]:
    """The patch, and the CPU seconds that the command took."""
    flags = ["--url", server.url, "--config", "skillgate.yaml", *(["--lexical"] if model == "none" else [])]
    before = children_cpu_seconds()
    patch = harness.output(binary, "improve", *flags, cwd=directory)
    return patch + "\n", children_cpu_seconds() - before


def measure(options: argparse.Namespace, model: str) -> list[str]:
    tools = lines(options.set / "tools.jsonl")[: options.skills]
    names = {tool["name"] for tool in tools}
    traffic, queries = (
        [case for case in lines(options.set / f"{name}.jsonl") if names.issuperset(case["expect"])]
        for name in ("traffic", "queries")
    )
    traffic = traffic[: options.logged]
    unknown = [case for case in lines(options.unknown) if not case["expect"]]
    logged_unknown, scored_unknown = unknown[: len(unknown) // 2], unknown[len(unknown) // 2 :]

    # The long timeout keeps a busy machine from routing some requests by words alone.
    routing = {"model": model, "learn": False, "timeout": "60s"}
    with harness.scratch(options.scratch) as directory, harness.scratch(options.scratch) as patched:
        write_skills(directory / "skills", tools)
        with serving_directory(options, directory, routing) as server:
            play(server, traffic, logged_unknown)
            server.settle()
            patch, cpu_seconds = propose(options.binary, server, directory, model)
            # The queries are routed only now, so that they are not in the log that the patch came from.
            before = score(server, queries, scored_unknown)
        proposals = re.search(r"Proposals: (\d+)", patch)
        held_out = re.search(r"Of the (\d+) that no edit holds, (\d+) pass before the whole patch and (\d+)", patch)
        if not proposals or not held_out:
            raise BenchmarkError(f"the command proposed nothing:\n{patch[:1000]}")
        shutil.copytree(directory / "skills", patched / "skills")
        # Inside another repository, `git apply` would silently skip every file.
        harness.output("git", "init", cwd=patched)
        harness.output("git", "apply", "-", input=patch, cwd=patched)
        with serving_directory(options, patched, routing) as server:
            after = score(server, queries, scored_unknown)

    questions, passed_before, passed_after = map(int, held_out.groups())
    counts = [f"{len(tools):,}", f"{len(traffic):,}", proposals[1], f"{len(queries):,}"]
    changes = [f"{old} → {new}" for old, new in zip(before, after, strict=True)]
    changes[-1] += f" of {len(scored_unknown)}"
    shown_gain = f"{100 * (passed_after - passed_before) / questions:.1f}"
    return ["`--lexical`" if model == "none" else model, *counts, *changes, shown_gain, f"{cpu_seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("set", type=Path, metavar="SET")
    parser.add_argument("unknown", type=Path, metavar="UNKNOWN", help="a queries.jsonl")
    add_options(parser)
    parser.add_argument("--logged", type=harness.positive, default=1000, help="how many past requests to play")
    parser.add_argument("--skills", type=harness.positive, help="use only the set's first skills, and their requests")
    options = parser.parse_args()
    rows = [measure(options, model) for model in dict.fromkeys(["none", options.model])]
    header = ["Routing", "Skills", "Logged", "Proposals", "Test queries", "Recall@1", "Recall@5", "Unknown accepted"]
    header += ["Gain that the patch shows", "CPU seconds"]
    harness.print_table(options.binary, "Before and after the patch, with learning off.", header, rows)


if __name__ == "__main__":
    harness.run(main)
