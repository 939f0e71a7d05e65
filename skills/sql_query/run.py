"""One read-only query, bounded in rows, bytes, memory and time."""

from __future__ import annotations

import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import shop

SECONDS = 2.0
HEAP_BYTES = 64 << 20
RESULT_CHARS = 1 << 20
# Python names SQLITE_FUNCTION and SQLITE_RECURSIVE only in some builds.
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, 31, 33}


class Guard:
    """Lets SQLite itself decide what a statement does, which no check of its text can."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.denied = False
        self.deadline = time.monotonic() + SECONDS
        database.execute(f"PRAGMA hard_heap_limit = {HEAP_BYTES}")
        # Sorts then count against that limit, instead of filling the disk.
        database.execute("PRAGMA temp_store = MEMORY")
        database.set_authorizer(self.authorize)
        database.set_progress_handler(self.expired, 100)

    def authorize(self, action: int, *_: str | None) -> int:
        self.denied |= action not in READING
        return sqlite3.SQLITE_DENY if self.denied else sqlite3.SQLITE_OK

    def expired(self) -> bool:
        return time.monotonic() > self.deadline


def run(params: Mapping[str, Any]) -> dict[str, object]:
    with closing(shop.connect()) as database:
        guard = Guard(database)
        try:
            return _select(database, params["query"], params.get("params", []), params["limit"])
        except MemoryError:
            return _failure("too_large", f"The query needs over {HEAP_BYTES >> 20} MiB. Select or sort less.")
        except OverflowError:
            return _failure("invalid_query", "A number in `params` does not fit in 64 bits. Send it as a string.")
        except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
            if guard.denied:
                return _failure("read_only", "This skill only reads tables. Send one SELECT statement.")
            if guard.expired():
                return _failure("too_slow", f"The query ran for over {SECONDS:g} s. Narrow it with WHERE or LIMIT.")
            return _failure(
                "invalid_query",
                f"SQLite refused the query: {str(error).rstrip('.')}. Send one SELECT, with a value in `params` for "
                "each ?. `SELECT sql FROM sqlite_master` shows the tables.",
            )


def _select(database: sqlite3.Connection, query: str, values: Sequence[object], limit: int) -> dict[str, object]:
    cursor = database.execute(query, values)
    if cursor.description is None:
        return _failure("invalid_query", "`query` selects nothing. Send one SELECT statement.")
    rows: list[list[object]] = []
    chars, truncated = 0, False
    for row in cursor:
        cells = [_cell(value) for value in row]
        chars += sum(len(str(cell)) for cell in cells)
        if chars > RESULT_CHARS and not rows:
            return _failure("too_large", f"One row has over {RESULT_CHARS} characters. Shorten it with substr().")
        if truncated := len(rows) == limit or chars > RESULT_CHARS:
            break
        rows.append(cells)
    return {"columns": [column[0] for column in cursor.description], "rows": rows, "truncated": truncated}


def _cell(value: object) -> object:
    """JSON has neither bytes nor infinity."""
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _failure(code: str, message: str) -> dict[str, object]:
    return {"success": False, "code": code, "error": message}
