"""How well and how fast `/route` picks skills, on a folder of data sets.

Each set is a directory with tools.jsonl ({name, description, parameters, applicable_scenes}) and queries.jsonl
({query, expect: [names]}). A query that expects no name should be `unknown`.
"""

import argparse
import http.client
import json
import time
from pathlib import Path
from statistics import mean, median

import harness
from harness import BenchmarkError
from routed_catalog import add_options, lines, serving
from sentence_transformers import SentenceTransformer

TIMED_PER_SET = 50


def accuracy(options: argparse.Namespace, sets: list[Path], reference: SentenceTransformer) -> None:
    def tokens(tools: object) -> int:
        return len(reference.tokenizer.tokenize(json.dumps(tools, ensure_ascii=False, separators=(",", ":"))))

    rows = []
    for mode, model in ("hybrid", options.model), ("lexical", "none"):
        recalls = []
        for folder in sets:
            kept: list[bool] = []
            accepted: list[bool] = []
            sizes: list[int] = []
            hits = []
            with serving(options, lines(folder / "tools.jsonl"), model) as server:
                for case in lines(folder / "queries.jsonl"):
                    gated = server.request("/route", {"query": case["query"], "provider": "anthropic"})
                    ranked = server.request("/route", {"query": case["query"], "limit": 5, "threshold": 0})
                    if {gated["mode"], ranked["mode"]} != {mode}:
                        raise BenchmarkError(f"a query of {folder.name} was not routed in {mode} mode")
                    (kept if case["expect"] else accepted).append(gated["decision"] == "match")
                    if case["expect"]:
                        hits.append([found["skill"] in case["expect"] for found in ranked["candidates"]])
                        sizes += [tokens(gated["tools"])] if gated["tools"] and len(sizes) < 200 else []
                full = tokens(server.request("/tools?provider=anthropic&builtins=false")["tools"])
            recalls.append([100 * mean(any(hit[:depth]) for hit in hits) for depth in (1, 5)])
            shares = [f"{100 * mean(decisions):.1f}" if decisions else "" for decisions in (kept, accepted)]
            saved = f"{mean(sizes):,.0f} of {full:,}"
            rows.append([f"{folder.name}, {mode}", *(f"{recall:.1f}" for recall in recalls[-1]), *shares, saved])
        rows.append([f"Mean, {mode}", *(f"{mean(column):.1f}" for column in zip(*recalls, strict=True)), "", "", ""])
    header = ["Set", "Recall@1", "Recall@5", "Valid kept %", "Unknown accepted %", "Tokens"]
    harness.print_table(options.binary, "Recall has the gate off; the rest has the defaults.", header, rows)


def speed(options: argparse.Namespace, sets: list[Path], reference: SentenceTransformer) -> None:
    pool = list({tool["name"]: tool for folder in sets for tool in lines(folder / "tools.jsonl")}.values())
    queries = [case["query"] for folder in sets for case in lines(folder / "queries.jsonl")[:TIMED_PER_SET]]
    rows = []
    for size in options.sizes:
        # Past the pool, tools repeat under names that differ only in hyphens, so their vectors are cached already.
        tools = [
            {**pool[n % len(pool)], "name": pool[n % len(pool)]["name"] + "-" * (n // len(pool))} for n in range(size)
        ]
        for mode, model in ("hybrid", options.model), ("lexical", "none"):
            ours, theirs = [], []
            with serving(options, tools, model) as server:
                connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
                # In turns of ten, with a pause, since each side's threads spin for a while after their work.
                for start in range(0, len(queries), 10):
                    time.sleep(0.2)
                    for query in queries[start : start + 10]:
                        started = time.perf_counter()
                        connection.request("POST", "/route", json.dumps({"query": query}).encode())
                        answer = connection.getresponse().read()
                        ours.append(1000 * (time.perf_counter() - started))
                        if json.loads(answer)["mode"] != mode:
                            raise BenchmarkError(f"a query was not routed in {mode} mode")
                    for query in queries[start : start + 10] if mode == "hybrid" else []:
                        started = time.perf_counter()
                        reference.encode(query)
                        theirs.append(1000 * (time.perf_counter() - started))
                peer = [f"{median(theirs):.1f}", f"{median(ours) / median(theirs):.2f}"] if theirs else ["", ""]
                rows.append([f"{size:,} skills, {mode}", f"{median(ours):.2f}", *peer, f"{server.rss_mb():.0f}"])
    header = ["Catalog", "Whole request, ms", "sentence-transformers, ms", "Ratio", "RSS MB"]
    harness.print_table(options.binary, f"Medians of {len(queries)} uncached queries.", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path)
    add_options(parser)
    parser.add_argument("--sizes", type=harness.positive, nargs="+", default=[2000, 20000], help="catalogs to time")
    parser.add_argument("--only", choices=["accuracy", "speed"], help="one of the two tables")
    options = parser.parse_args()
    if not (sets := sorted(path.parent for path in options.data.glob("*/tools.jsonl"))):
        raise BenchmarkError(f"no directory in {options.data} has a tools.jsonl")
    reference = SentenceTransformer(options.model)
    for table in accuracy, speed:
        if options.only in (None, table.__name__):
            table(options, sets, reference)


if __name__ == "__main__":
    harness.run(main)
