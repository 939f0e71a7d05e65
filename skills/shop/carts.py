"""The sample carts. Each skill that uses them says `shared_data: true`."""

from __future__ import annotations

import json
from contextlib import closing
from pathlib import Path

import shop

Carts = dict[str, dict[str, int]]


def load(data_dir: str) -> Carts:
    """Each user's quantities, by SKU."""
    saved = Path(data_dir, "carts.json")
    carts: Carts = json.loads(saved.read_text(encoding="utf-8")) if saved.exists() else {}
    if not carts:
        with closing(shop.connect()) as database:
            for user, sku, quantity in database.execute("SELECT * FROM carts ORDER BY user, sku"):
                carts.setdefault(user, {})[sku] = quantity
    return carts


def save(data_dir: str, carts: Carts) -> None:
    """Renamed into place, because a read may run at the same time."""
    draft = Path(data_dir, "carts.draft")
    draft.write_text(json.dumps(carts), encoding="utf-8")
    draft.replace(Path(data_dir, "carts.json"))


def no_cart(user: str) -> dict[str, object]:
    return {"success": False, "code": "no_cart", "error": f'The user "{user}" has no cart.'}
