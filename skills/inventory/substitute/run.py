"""A product to offer in place of another."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

import shop

NEAREST = """
    SELECT sku FROM products
    WHERE category = :category AND sku <> :sku AND sku IN (SELECT sku FROM stock WHERE quantity > 0)
    ORDER BY abs(price_cents - :price_cents), sku
"""


def run(params: Mapping[str, str]) -> dict[str, object]:
    with closing(shop.connect()) as database:
        product = shop.product(database, params["sku"])
        if product is None:
            return shop.unknown_sku(database, params["sku"])
        nearest = database.execute(NEAREST, dict(product)).fetchone()
    return {"sku": product["sku"], "substitute": nearest and nearest["sku"]}
