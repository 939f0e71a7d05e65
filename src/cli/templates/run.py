from typing import Any


def run(params: dict[str, Any], context: dict[str, Any]) -> dict[str, Any]:
    """`params` is already valid. Return any JSON value, or raise with a message that a model can act on."""
    return {"greeting": f"Hello, {params['name']}!"}
