"""Turns pydantic's models and types into the JSON that pydantic itself would send, without importing it."""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Callable
from typing import Any


def simplify(value: Any, fallback: Callable[[Any], Any]) -> Any:
    """Returns plain JSON, or `value` itself if it is not pydantic's. `fallback` converts what pydantic cannot."""
    kind = type(value)
    if hasattr(kind, "__pydantic_serializer__"):
        return from_model(without_missing_dates(value), fallback)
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
    serializer = type(model).__pydantic_serializer__
    return json.loads(serializer.to_json(model, by_alias=True, warnings=False, fallback=fallback))


def without_missing_dates(whole: Any) -> Any:
    """A copy with `None` for each of pandas' NaT, which pydantic takes for a date and fails on."""
    missing = getattr(sys.modules.get("pandas"), "NaT", None)
    # Each object is copied once, since a field that is never written may well lead back to its parent.
    copies: dict[int, Any] = {}

    def clean(value: Any) -> Any:
        if type(value) is dict:
            return {key: clean(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(clean, value))
        has_fields = hasattr(type(value), "__pydantic_serializer__") or hasattr(type(value), "__dataclass_fields__")
        if not (has_fields and hasattr(value, "__dict__")):
            return None if value is missing else value
        if id(value) not in copies:
            copies[id(value)] = clone = copy.copy(value)
            vars(clone).update(clean(vars(value)))
        return copies[id(value)]

    return whole if missing is None else clean(whole)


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
