"""What one cart holds."""

from __future__ import annotations

from collections.abc import Mapping

import carts


def run(params: Mapping[str, str], context: Mapping[str, str]) -> dict[str, object]:
    cart = carts.load(context["data_dir"]).get(params["user"])
    return carts.no_cart(params["user"]) if cart is None else {"skus": list(cart), "quantities": cart}
