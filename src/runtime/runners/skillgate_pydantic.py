"""Turns pydantic's models and types into the JSON that pydantic itself would send, without importing it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any


def simplify(value: Any, fallback: Callable[[Any], Any]) -> Any:
    """Returns plain JSON, or `value` itself if it is not pydantic's. `fallback` converts what pydantic cannot."""
    kind = type(value)
    if hasattr(kind, "__pydantic_serializer__"):
        return from_model(value, fallback)
    if not any(map(is_from_pydantic, kind.__mro__)) or isinstance(value, (str, int, float, dict, list)):
        return value
    # Version 2 also has the models of version 1, under `pydantic.v1`.
    if hasattr(kind, "__config__") and hasattr(kind, "json"):
        return json.loads(value.json(by_alias=True))
    # As text, a secret is masked, and a URL or an address is written out.
    is_text = hasattr(kind, "get_secret_value") or hasattr(kind, "unicode_string") or kind.__name__ == "NameEmail"
    return str(value) if is_text else value


def from_model(model: Any, fallback: Callable[[Any], Any]) -> Any:
    """Converts a model or a dataclass of version 2. A class may override how it is dumped, as to hide a field."""
    if overrides(model, "model_dump"):
        return dump(model.model_dump, mode="json", by_alias=True)
    if overrides(model, "model_dump_json"):
        return json.loads(dump(model.model_dump_json, by_alias=True))
    return json.loads(type(model).__pydantic_serializer__.to_json(model, by_alias=True, fallback=fallback))


def overrides(model: Any, method: str) -> bool:
    return any(method in vars(base) and not is_from_pydantic(base) for base in type(model).__mro__)


def dump(method: Callable[..., Any], **options: Any) -> Any:
    try:
        return method(**options)
    except (TypeError, ValueError):
        # The override takes no options or sets these itself, or a field has a type that pydantic cannot write.
        return method()


def is_from_pydantic(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in ("pydantic", "pydantic_core")
