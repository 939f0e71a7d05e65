"""Adapts the JSON Schemas that pydantic writes to the way in which the gateway uses them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict, PydanticInvalidForJsonSchema
from pydantic.json_schema import GenerateJsonSchema

# Any class is allowed, so that a union such as `str | Locale` keeps the choices that JSON has. Alone it has no schema.
CONFIG = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="base64", ser_json_bytes="base64")
# These are the forms that `skillgate_report.plain` gives to bytes and durations outside a model.
RESULT_CONFIG = ConfigDict(ser_json_bytes="base64", ser_json_timedelta="float")
DECIMAL_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


class Schemas(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title that repeats the field's name would only cost a model tokens."""
        return False

    def default_schema(self, schema: Any) -> Any:
        """The gateway fills in a schema's `default`. A model would take that field for one that was sent, and code that
        updates a record from `model_dump(exclude_unset=True)` would overwrite it. So a default is only mentioned.
        """
        generated = super().default_schema(schema)
        default = generated.pop("default", None)
        if self.mode == "validation" and isinstance(default, (str, int, float)):
            generated["x-default"] = default
        return generated

    def union_schema(self, schema: Any) -> Any:
        generated = super().union_schema(schema)
        if generated.get("anyOf") == []:
            raise PydanticInvalidForJsonSchema("no choice of the union has a schema")
        return generated

    def decimal_schema(self, schema: Any) -> Any:
        """pydantic's own pattern has look-aheads, which providers refuse, and rules out a result such as `1E+3`."""
        if self.mode == "serialization":
            return {"type": "string"}
        names = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
        bounds = {keyword: float(schema[name]) for name, keyword in names.items() if schema.get(name) is not None}
        return {"anyOf": [{"type": "number", **bounds}, {"type": "string", "pattern": DECIMAL_PATTERN}]}

    def datetime_schema(self, schema: Any) -> Any:
        """JSON Schema's `date-time` needs an offset, and much Python code works without one."""
        generated = super().datetime_schema(schema)
        if self.mode == "validation" and schema.get("tz_constraint") in (None, "naive"):
            generated["x-offset-optional"] = True
        return generated


def tidy_parameters(schema: dict[str, Any]) -> None:
    for part in list(subschemas(schema)):
        part.pop("title", None)
        if "properties" in part:
            # pydantic would drop an unknown field, and the model would believe that it was honoured.
            part.setdefault("additionalProperties", False)
        default = part.pop("x-default", None)
        if part.get("format") == "password":
            part["x-sensitive"] = True
        elif default is not None and "default" not in part:
            part["description"] = f"{part.get('description', '')} Default: {json.dumps(default)}.".strip()


def subschemas(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get(keyword) for keyword in ("items", "additionalProperties", "propertyNames")]
        for keyword in "anyOf", "oneOf", "allOf", "prefixItems":
            inner += schema.get(keyword, [])
        for keyword in "properties", "patternProperties", "$defs":
            inner += schema.get(keyword, {}).values()
        for part in inner:
            yield from subschemas(part)


def core_parts(core_schema: object) -> Iterator[dict[str, Any]]:
    """Every mapping in one of pydantic's internal schemas."""
    if isinstance(core_schema, dict):
        yield core_schema
        core_schema = [part for key, part in core_schema.items() if key not in ("default", "metadata")]
    if isinstance(core_schema, (list, tuple)):
        for part in core_schema:
            yield from core_parts(part)
