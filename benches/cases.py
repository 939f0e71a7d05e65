"""What load.py measures. Each case is one row of its table."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Case:
    label: str
    # What differs from the defaults, in the skill's manifest or in the gateway's settings.
    settings: str = ""
    server: Literal["skillgate", "baseline", "toolbox", "fastmcp", "fastmcp-proxy", "fastmcp-proxy-kept"] = "skillgate"
    # The case whose rate this one's is divided by, and the least ratio that it should reach.
    against: str = "baseline"
    target: float | None = None
    skill: str = "add"
    # The shape of the request, which invoke.lua builds. An `entity` call also names one of 1,000 accounts.
    request: Literal["call", "entity", "turn", "mcp"] = "call"
    path: str = "/invoke"
    is_keyed: bool = False
    connections: int = 32
    postgres: bool = True
    guards: bool = True
    more_skills: int = 0
    # The skills that ten policies cover, and those that a budget covers. No policy matches, and no budget runs out.
    policies_on: str = ""
    budget_on: str = ""
    # Another build than `--binary`.
    binary: Path | None = None


BASELINE = Case("FastAPI", server="baseline")
READ = Case("A quick read", target=4)
TURN = Case("A turn of one read, under a key", request="turn", path="/invoke?provider=openai", is_keyed=True, target=2)
WRITE = Case("A keyed write", "`concurrency: 64`", skill="add_write", is_keyed=True, target=1.5)
ENTITY_WRITE = replace(
    WRITE,
    label="A keyed write, ordered by entity",
    settings="`concurrency: {by: [account]}`",
    skill="add_entity",
    request="entity",
    target=1.2,
)
SERIAL_WRITE = Case("A keyed write, one at a time", skill="add_serial", is_keyed=True)
WAITING_READ = Case(
    "An async Python read that waits 100 ms",
    "`calls_per_worker: 256`",
    against="baseline-async",
    target=2,
    skill="wait_async",
    connections=1024,
)
FASTMCP = Case("FastMCP", server="fastmcp", against="fastmcp", request="mcp", path="/mcp", postgres=False)
PROXY = replace(FASTMCP, label="FastMCP's proxy in front of it", server="fastmcp-proxy")
KEPT_PROXY = replace(PROXY, settings="One session for all calls", server="fastmcp-proxy-kept")
PROXIED = replace(FASTMCP, label="Skillgate in front of it, on SQLite", server="skillgate", skill="proxied__add")


def on_sqlite(case: Case) -> Case:
    return replace(case, label=f"{case.label}, on SQLite", postgres=False, target=None)


def with_rules(name: str, case: Case) -> dict[str, Case]:
    """The cases that add rules to the one of this name."""
    case = replace(case, against=name, target=None)
    ruled = replace(case, policies_on=case.skill, budget_on=case.skill)
    return {
        f"{name}-other-rules": replace(
            case, settings="Ten policies and a budget, for other skills", policies_on="wait_*", budget_on="wait_*"
        ),
        f"{name}-policies": replace(ruled, settings="Ten policies", budget_on=""),
        f"{name}-budget": replace(ruled, settings="Ten policies and a budget"),
    }


CASES = {
    "baseline-async": Case(
        "FastAPI, an async function that waits 100 ms",
        server="baseline",
        against="baseline-async",
        path="/wait/async",
        connections=1024,
    ),
    "async": WAITING_READ,
    "node": replace(WAITING_READ, label="The same in Node", skill="wait_node"),
    "baseline-threads": Case(
        "FastAPI, a plain function that waits 100 ms",
        server="baseline",
        against="baseline-threads",
        path="/wait/thread",
        connections=256,
    ),
    "threads": Case(
        "A plain Python read that waits 100 ms",
        "`calls_per_worker: 32`",
        against="baseline-threads",
        target=2,
        skill="wait_thread",
        connections=256,
    ),
    "baseline": BASELINE,
    "read": READ,
    "turn": TURN,
    "write": WRITE,
    "entity": ENTITY_WRITE,
    "serial": SERIAL_WRITE,
    "sqlite-read": on_sqlite(READ),
    "sqlite-turn": on_sqlite(TURN),
    "sqlite-write": on_sqlite(WRITE),
    "sqlite-entity": on_sqlite(ENTITY_WRITE),
    "sqlite-serial": on_sqlite(SERIAL_WRITE),
    "member": replace(on_sqlite(READ), settings="A collection's member", skill="sums:add", against="sqlite-read"),
    "async-member": replace(
        WAITING_READ, settings="A collection's member", skill="sums:wait", against="async", target=None
    ),
    "unguarded": replace(on_sqlite(READ), settings="No key, `sandbox.mode: off`", guards=False, against="sqlite-read"),
    "crowded": replace(on_sqlite(READ), settings="10,000 more skills", more_skills=10_000, against="sqlite-read"),
    **with_rules("read", READ),
    **with_rules("write", WRITE),
    **with_rules("sqlite-write", on_sqlite(WRITE)),
    "toolbox": Case(
        "MCP Toolbox, an `http` tool", server="toolbox", against="toolbox", request="mcp", path="/mcp", postgres=False
    ),
    "http": Case("An `http` skill, on SQLite", against="toolbox", target=3, skill="add_http", postgres=False),
    "fastmcp": FASTMCP,
    "proxy": PROXY,
    "proxy-kept": KEPT_PROXY,
    "proxied": replace(PROXIED, against="proxy", target=3),
    "mcp": Case(
        "A quick read through `/mcp`, on SQLite",
        against="fastmcp",
        target=6,
        request="mcp",
        path="/mcp",
        postgres=False,
    ),
    "baseline-latency": replace(BASELINE, against="baseline-latency", connections=1),
    "fastmcp-latency": replace(FASTMCP, against="fastmcp-latency", connections=1),
    "proxy-latency": replace(PROXY, against="fastmcp-latency", connections=1),
    "proxy-kept-latency": replace(KEPT_PROXY, against="fastmcp-latency", connections=1),
    "proxied-latency": replace(PROXIED, against="fastmcp-latency", connections=1),
    "latency": replace(READ, against="baseline-latency", target=1, connections=1),
    "sqlite-latency": replace(on_sqlite(READ), against="baseline-latency", connections=1),
}
