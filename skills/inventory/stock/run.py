"""Stock of one product."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

import shop


def run(params: Mapping[str, str]) -> dict[str, object]:
    with closing(shop.connect()) as database:
        product = shop.product(database, params["sku"])
        if product is None:
            return shop.unknown_sku(database, params["sku"])
        rows = database.execute(
            "SELECT store, size, quantity FROM stock WHERE sku = ? ORDER BY store, size", [product["sku"]]
        ).fetchall()

    if size := shop.code(params.get("size", "")):
        sizes = sorted({row["size"] for row in rows if row["size"]})
        if size not in sizes:
            advice = f"Send one of {', '.join(sizes)}, or leave" if sizes else "It comes in one size, so leave"
            message = f'{product["sku"]} is not sold in size "{size}". {advice} `size` out.'
            return {"success": False, "code": "unknown_size", "error": message}
        rows = [row for row in rows if row["size"] == size]
    if store := params.get("store"):
        rows = [row for row in rows if row["store"] == store]

    quantity = sum(row["quantity"] for row in rows)
    return {
        "sku": product["sku"],
        "name": product["name"],
        "name_zh": product["name_zh"],
        "in_stock": quantity > 0,
        "quantity": quantity,
        "locations": [dict(row) for row in rows],
    }
