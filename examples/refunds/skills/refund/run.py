"""Stands in for a payment service."""

from typing import Any

CUSTOMERS = {81: "ann", 82: "ann", 90: "bob"}


def run(params: dict[str, Any], context: Any) -> dict[str, Any]:
    # The policy has checked that `user` is the end user. Only the skill can know whose order this is.
    if CUSTOMERS.get(params["order"]) != params["user"]:
        return {"success": False, "error": "This customer has no such order."}
    return {"refunded": params["amount"], "order": params["order"], "asked_by": context.on_behalf_of}
