"""Swaps one product in a cart for another."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

import carts
import shop


def run(params: Mapping[str, str], context: Mapping[str, str]) -> dict[str, object]:
    everyone = carts.load(context["data_dir"])
    cart, old, new = everyone.get(params["user"]), shop.code(params["old_sku"]), shop.code(params["new_sku"])
    if cart is None:
        return carts.no_cart(params["user"])
    if old not in cart:
        return {"success": False, "code": "not_in_cart", "error": f"The cart has {', '.join(cart)}, and no {old}."}
    with closing(shop.connect()) as database:
        if shop.product(database, new) is None:
            return shop.unknown_sku(database, new)
    quantity = cart.pop(old)
    cart[new] = cart.get(new, 0) + quantity
    carts.save(context["data_dir"], everyone)
    return {"old_sku": old, "new_sku": new, "quantity": quantity}
