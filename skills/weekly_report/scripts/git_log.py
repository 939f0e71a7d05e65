#!/usr/bin/env python3
"""Summarizes `git log` output, from files, standard input or a repository, as JSON."""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from pathlib import Path

HOW = "Send the output of `git log --shortstat` as stdin or as a file, or pass --repo PATH."
COLOUR = re.compile(r"\x1b\[[\d;]*m")
DECORATION = r"(?: \((?:HEAD|tag: |origin/)[^)]*\))?"
# git's default, iso, iso-strict, short and rfc dates, each without its time.
DATES = {
    r"(\d{4}-\d\d-\d\d).*": "%Y-%m-%d",
    r"\w{3} (\w{3} +\d+) [\d:]+ (\d{4}).*": "%b %d %Y",
    r"\w{3}, (\d+ \w{3} \d{4}).*": "%d %b %Y",
}
KINDS = {
    "features": r"(?:feat|feature|add|adds|added|implement|introduce|support)\b|新增|添加|实现|支持",
    "fixes": r"(?:fix|fixes|fixed|bugfix|hotfix|revert|repair)\b|修复|修正|解决",
    "other": "",
}


class LogError(Exception):
    """What is wrong with the input, and what to send instead."""


@dataclass
class Commit:
    id: str
    subject: str = ""
    author: str | None = None
    email: str = ""
    day: date | None = None
    merge: bool = False
    insertions: int | None = None
    deletions: int | None = None


def parse(log: str) -> list[Commit]:
    """Reads git's default, `full`, `fuller` and `--oneline` formats, with or without statistics."""
    lines = [line.rstrip() for line in COLOUR.sub("", log).split("\n")]
    if any(re.match(r"[*|\\/ ]*\*[*|\\/ ]* (?:commit )?[0-9a-f]{7}", line) for line in lines[:1]):
        raise LogError(f"This log was made with --graph. {HOW}")
    commits: list[Commit] = []
    for line in lines:
        if match := re.fullmatch(r"commit ([0-9a-f]{7,64})(?: .*)?", line):
            commits.append(Commit(match[1]))
        elif match := re.fullmatch(f"([0-9a-f]{{7,64}}){DECORATION} (.+)", line):
            commits.append(Commit(match[1], match[2], merge=match[2].startswith("Merge ")))
        elif commits:
            _add_detail(commits[-1], line)
    if log.strip() and not commits:
        raise LogError(f"No commit was found in the input. {HOW}")
    return commits


def _add_detail(commit: Commit, line: str) -> None:
    if match := re.fullmatch(r"Author:\s+([^<]*)(?:<(.*)>)?", line):
        commit.author, commit.email = match[1].strip(), match[2] or ""
    elif match := re.fullmatch(r"(?:Author)?Date:\s+(.*)", line):
        commit.day = _day(match[1])
    elif line.startswith("Merge: "):
        commit.merge = True
    elif line.startswith("    "):
        commit.subject = commit.subject or line.strip()
    elif match := re.fullmatch(r" \d+ files? changed(?:, (\d+) insertions?\(\+\))?(?:, (\d+) deletions?\(-\))?", line):
        commit.insertions, commit.deletions = int(match[1] or 0), int(match[2] or 0)
    elif match := re.match(r"(\d+)\t(\d+)\t", line):
        commit.insertions = (commit.insertions or 0) + int(match[1])
        commit.deletions = (commit.deletions or 0) + int(match[2])


def _day(text: str) -> date | None:
    for pattern, layout in DATES.items():
        if match := re.fullmatch(pattern, text):
            with suppress(ValueError):
                return datetime.strptime(" ".join(match.groups()), layout).date()
    return None


def select(commits: list[Commit], since: date | None, until: date | None, author: str | None) -> list[Commit]:
    """Drops merges, repeats, and whatever the filters exclude."""
    chosen = [commit for commit in {commit.id: commit for commit in commits}.values() if not commit.merge]
    if (since or until) and any(commit.day is None for commit in chosen):
        raise LogError(f"--since and --until need dates, which this log lacks. {HOW}")
    if author and any(commit.author is None for commit in chosen):
        raise LogError(f"--author needs authors, which this log lacks. {HOW}")
    return [
        commit
        for commit in chosen
        if (commit.day is None or (since or date.min) <= commit.day <= (until or date.max))
        and (author or "").casefold() in f"{commit.author} {commit.email}".casefold()
    ]


def summarize(commits: list[Commit]) -> dict[str, object]:
    days = [commit.day for commit in commits if commit.day]
    counted = [commit for commit in commits if commit.insertions is not None]
    groups: dict[str, list[dict[str, object]]] = {kind: [] for kind in KINDS}
    for commit in commits:
        kind = next(kind for kind, start in KINDS.items() if re.match(start, commit.subject, re.IGNORECASE))
        groups[kind].append(
            {"id": commit.id[:7], "day": commit.day, "author": commit.author, "subject": commit.subject}
        )
    return {
        "first_day": min(days, default=None),
        "last_day": max(days, default=None),
        "commits": len(commits),
        "insertions": sum(commit.insertions or 0 for commit in counted) if counted else None,
        "deletions": sum(commit.deletions or 0 for commit in counted) if counted else None,
        "authors": dict(Counter(commit.author for commit in commits if commit.author).most_common()),
        **groups,
    }


def from_repository(path: Path, since: date) -> str:
    # A mounted repository usually belongs to another user, which git refuses unless it is named as safe.
    git = ["git", "-c", f"safe.directory={path.resolve()}", "-C", str(path), "log"]
    layout = ["--format=medium", "--date=short", "--shortstat", "--no-show-signature", "--no-notes", "--encoding=UTF-8"]
    # git compares instants, while `select` compares each author's own day, so ask for a little more.
    start = max(since, date(1970, 1, 3)) - timedelta(days=2)
    result = subprocess.run([*git, *layout, f"--since={start}"], capture_output=True, check=False)
    if result.returncode != 0:
        raise LogError(
            f"git cannot read {path}: {result.stderr.decode(errors='replace').strip()}\n"
            "A repository must be listed under `permissions.read` in SKILL.md and granted in `sandbox.paths`. "
            "Otherwise, send the output of `git log --shortstat` as stdin."
        )
    return result.stdout.decode(errors="replace")


def from_input(files: list[Path]) -> str:
    contents = [file.read_bytes() for file in files] or [sys.stdin.buffer.read()]
    try:
        log = "\n".join(content.decode("utf-8-sig") for content in contents)
    except UnicodeDecodeError:
        raise LogError("The log is not UTF-8 text. Save it as UTF-8 and send it again.") from None
    if not log.strip():
        raise LogError(f"The input is empty. {HOW}")
    return log


def day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date; send YYYY-MM-DD") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="saved `git log` output (default: standard input)")
    parser.add_argument("--repo", type=Path, help="read this repository instead")
    parser.add_argument("--since", type=day, help="the first day (with --repo, six days before the last by default)")
    parser.add_argument("--until", type=day, help="the last day")
    parser.add_argument("--author", help="part of an author's name or address")
    options = parser.parse_args()
    if options.repo and options.files:
        parser.error("pass files or --repo, not both")
    if options.since and options.until and options.since > options.until:
        parser.error("--since is after --until; swap them")

    try:
        if options.repo:
            options.since = options.since or (options.until or datetime.now(timezone.utc).date()) - timedelta(days=6)
            log = from_repository(options.repo, options.since)
        else:
            log = from_input(options.files)
        commits = select(parse(log), options.since, options.until, options.author)
    except (LogError, OSError, OverflowError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(json.dumps(summarize(commits), ensure_ascii=False, default=str).encode() + b"\n")


if __name__ == "__main__":
    main()
