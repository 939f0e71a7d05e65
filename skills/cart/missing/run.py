"""Why there is no cart."""

from __future__ import annotations

from collections.abc import Mapping

import carts


def run(params: Mapping[str, str], context: Mapping[str, str]) -> dict[str, object]:
    user, known = params["user"], carts.load(context["data_dir"])
    if user in known:
        return {"has_cart": True, "advice": "The cart is there. Read it again."}
    if (meant := user.strip().lower()) in known:
        return {"has_cart": False, "advice": f'Ids are in lower case. Try "{meant}".'}
    return {"has_cart": False, "advice": "Nothing has been put in a cart under this id. Ask the shopper to check it."}
