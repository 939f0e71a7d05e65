"""How much `/route` gains by learning from traffic, and what it loses.

SET is a directory as for routing.py, which also has traffic.jsonl: past requests, in the form of its queries. Each is
routed and then confirmed by a call, through HTTP. The requests of UNKNOWN that expect no name should be `unknown`.
"""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import harness
from harness import BenchmarkError, Server
from routed_catalog import Json, add_options, lines, serving

# Takes a past request and the router's first five for it, and gives the skill that the agent calls, if any.
Agent = Callable[[Json, list[str]], str | None]


def first_five(server: Server, query: str, headers: dict[str, str] | None = None) -> list[str]:
    routed = server.request("/route", {"query": query, "limit": 5, "threshold": 0}, headers)
    return [found["skill"] for found in routed["candidates"]]


def play(server: Server, traffic: list[Json], agent: Agent, any_skill: str) -> float:
    """Returns how many seconds after the last call its request was routed as that call had taught."""
    for number, request in enumerate(traffic):
        conversation = {"X-Conversation-Id": f"c{number}"}
        if skill := agent(request, first_five(server, request["query"], conversation)):
            server.request("/invoke", {"skill": skill}, conversation)
    last, conversation = "qzx vvkj", {"X-Conversation-Id": "last"}
    first_five(server, last, conversation)
    server.request("/invoke", {"skill": any_skill}, conversation)
    started = time.monotonic()

    def is_learned() -> bool:
        time.sleep(0.2)
        # With the gate off, the first skill by name would come first among those that match nothing.
        return [found["skill"] for found in server.request("/route", {"query": last})["candidates"][:1]] == [any_skill]

    server.wait("the last request to be learned", is_learned)
    return time.monotonic() - started


def score(server: Server, queries: list[Json], unknown: list[Json], without_traffic: set[str]) -> list[str]:
    def is_accepted(case: Json) -> bool:
        return bool(server.request("/route", {"query": case["query"]})["decision"] == "match")

    def recalls(hits: list[list[bool]]) -> list[float]:
        return [mean(any(hit[:depth]) for hit in hits) for depth in (1, 5)]

    hits = [[skill in case["expect"] for skill in first_five(server, case["query"])] for case in queries]
    of_quarter = [hit for hit, case in zip(hits, queries, strict=True) if without_traffic.issuperset(case["expect"])]
    shares = [*recalls(hits), mean(map(is_accepted, queries)), mean(map(is_accepted, unknown)), *recalls(of_quarter)]
    return [f"{100 * share:.1f}" for share in shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("set", type=Path, metavar="SET")
    parser.add_argument("unknown", type=Path, metavar="UNKNOWN", help="a queries.jsonl")
    add_options(parser)
    options = parser.parse_args()
    tools, traffic, queries = (lines(options.set / f"{name}.jsonl") for name in ("tools", "traffic", "queries"))
    unknown = [case for case in lines(options.unknown) if not case["expect"]]
    names, chance = [tool["name"] for tool in tools], random.Random(1)
    quarter = set(chance.sample(names, len(names) // 4))

    def sometimes_wrong(request: Json, choices: list[str]) -> str:
        wrong = [name for name in choices if name not in request["expect"]]
        return str(chance.choice(wrong) if chance.random() < 0.2 else request["expect"][0])

    agents: dict[str, Agent | None] = {
        "None": None,
        "Every request is confirmed": lambda request, _: request["expect"][0],
        "A fifth for any wrong skill": lambda request, _: sometimes_wrong(request, names),
        "A fifth for a wrong one of the first five": sometimes_wrong,
        "Only if the right one was among the first five": lambda request, five: next(
            (name for name in five if name in request["expect"]), None
        ),
        "None for a quarter of the skills": lambda request, _: next(
            (name for name in request["expect"] if name not in quarter), None
        ),
    }
    rows = []
    for name, agent in agents.items():
        with serving(options, tools, options.model) as server:
            delay = f"{play(server, traffic, agent, min(set(names) - quarter)):.1f}" if agent else ""
            rows.append([name, *score(server, queries, unknown, quarter), delay])
            if "routing lexically" in server.log.read_text():
                raise BenchmarkError("the model did not answer for some requests, which were routed by words alone")
    header = ["Traffic", "Recall@1", "Recall@5", "Valid kept %", "Unknown accepted %"]
    header += ["The quarter's recall@1", "The quarter's recall@5", "Seconds to take effect"]
    harness.print_table(options.binary, f"{len(traffic):,} past requests, from one caller.", header, rows)


if __name__ == "__main__":
    harness.run(main)
