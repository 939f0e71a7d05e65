"""The sample database. Each skill that uses it names this directory under `libraries`."""

from __future__ import annotations

import sqlite3
import unicodedata
from pathlib import Path

SCRIPT = Path(__file__).with_name("shop.sql").read_text(encoding="utf-8")


def connect() -> sqlite3.Connection:
    """A private copy in memory, so that no call can change what another one sees."""
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.executescript(SCRIPT)
    database.row_factory = sqlite3.Row
    return database


def code(text: str) -> str:
    """A SKU or size as the database spells it, whatever the letter case or keyboard."""
    return unicodedata.normalize("NFKC", text).strip().upper()


def product(database: sqlite3.Connection, sku: str) -> sqlite3.Row | None:
    row: sqlite3.Row | None = database.execute("SELECT * FROM products WHERE sku = ?", [code(sku)]).fetchone()
    return row


def unknown_sku(database: sqlite3.Connection, sku: str) -> dict[str, object]:
    products = database.execute("SELECT sku, name FROM products ORDER BY sku LIMIT 20")
    known = ", ".join(f"{row['sku']} ({row['name']})" for row in products)
    return {"success": False, "code": "unknown_sku", "error": f'No product has the SKU "{sku}". Send one of: {known}.'}
