"""The price of one product."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import shop


def run(params: Mapping[str, Any]) -> dict[str, object]:
    quantity = int(params["quantity"])
    with closing(shop.connect()) as database:
        product = shop.product(database, params["sku"])
        if product is None:
            return shop.unknown_sku(database, params["sku"])
        (percent_off,) = database.execute(
            "SELECT coalesce(max(percent_off), 0) FROM discounts WHERE sku = ? AND min_quantity <= ?",
            [product["sku"], quantity],
        ).fetchone()

    # Rounded per unit, half a cent up, so that the total is the unit price times the quantity.
    unit_cents = (product["price_cents"] * (100 - percent_off) + 50) // 100
    return {
        "sku": product["sku"],
        "name": product["name"],
        "name_zh": product["name_zh"],
        "currency": product["currency"],
        "list_price": _amount(product["price_cents"]),
        "percent_off": percent_off,
        "unit_price": _amount(unit_cents),
        "quantity": quantity,
        "total": _amount(unit_cents * quantity),
    }


def _amount(cents: int) -> str:
    """Text, because a client may read a JSON number as a binary float."""
    return f"{cents // 100}.{cents % 100:02}"
