"""Checks every tool of the gateway at SKILLGATE_URL, in each provider's form, and prints how many there are.

The SDKs' types take any object as a schema, so the rules that the providers' servers add are checked here too.
"""

import os
import re
from itertools import product

import anthropic
import botocore.session
import httpx2
import mcp.types
from botocore.validate import validate_parameters
from google.genai import interactions
from google.genai import types as gemini
from jsonschema import Draft202012Validator
from openai.types import chat, responses
from referencing import Registry
from referencing.jsonschema import DRAFT202012
from test_providers import check

# OpenAI's list has room for 128, and the names travel in the query.
NAMES_PER_LIST = 60
BEDROCK_TOOLS = botocore.session.Session().get_service_model("bedrock-runtime").shape_for("ToolConfiguration")


def names_and_schemas(provider, tools):
    """Fails unless the list fits the type that the provider's SDK has for it."""
    if provider == "openai":
        check(list[chat.ChatCompletionFunctionToolParam], tools)
        return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if provider == "openai-responses":
        check(list[responses.FunctionToolParam], tools)
        return {tool["name"]: tool["parameters"] for tool in tools}
    if provider == "anthropic":
        check(list[anthropic.types.ToolParam], tools)
        return {tool["name"]: tool["input_schema"] for tool in tools}
    if provider == "gemini":
        check(list[gemini.Tool], tools)
        return {tool["name"]: tool["parametersJsonSchema"] for tool in tools[0]["functionDeclarations"]}
    if provider == "gemini-interactions":
        check(list[interactions.FunctionParam], tools)
        return {tool["name"]: tool["parameters"] for tool in tools}
    if provider == "bedrock":
        validate_parameters({"tools": tools}, BEDROCK_TOOLS)
        for spec in (tool["toolSpec"] for tool in tools):
            assert spec.get("strict") or spec["inputSchema"]["json"].keys() <= {"type", "properties", "required"}, spec
        return {tool["toolSpec"]["name"]: tool["toolSpec"]["inputSchema"]["json"] for tool in tools}
    check(list[mcp.types.Tool], tools)
    return {tool["name"]: tool["inputSchema"] for tool in tools}


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        for child in DRAFT202012.subresources_of(schema):
            yield from subschemas(child)


def check_schema(provider, schema):
    # Python's regular expressions are not JSON Schema's, so formats in the metaschema are left unchecked.
    Draft202012Validator(Draft202012Validator.META_SCHEMA).validate(schema)
    assert schema["type"] == "object"
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for node in subschemas(schema):
        resolver.lookup(node.get("$ref", "#"))
    if provider == "mcp":
        return
    assert "properties" in schema and not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}
    for node in subschemas(schema):
        properties = node.get("properties", {})
        assert "array" not in node.get("type", []) or "items" in node, node
        assert set(node.get("required", [])) <= properties.keys(), node
        assert not provider.startswith(("gemini", "bedrock")) or "$ref" not in node, node
        # OpenAI compiles patterns with Python's engine, and refuses look-arounds too.
        for pattern in [node.get("pattern", ""), *node.get("patternProperties", {})]:
            assert not re.search(r"\(\?<?[=!]", re.compile(pattern).pattern), node
        assert all(abs(node.get(bound, 0)) < 2**53 for bound in ["minimum", "maximum"]), node
        if provider in ("anthropic", "bedrock"):
            assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in properties), node


def main():
    gateway = httpx2.Client(base_url=os.environ["SKILLGATE_URL"], timeout=120)
    names = [skill["tool_name"] for skill in gateway.get("/skills").json()["skills"] if skill["status"] == "ready"]
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in names)
    providers = ["openai", "openai-responses", "anthropic", "gemini", "gemini-interactions", "bedrock", "mcp"]
    for provider, strict, start in product(providers, ["false", "true"], range(0, len(names), NAMES_PER_LIST)):
        asked = names[start : start + NAMES_PER_LIST]
        query = {"provider": provider, "strict": strict, "builtins": "false", "names": ",".join(asked)}
        listed = names_and_schemas(provider, gateway.get("/tools", params=query).raise_for_status().json()["tools"])
        assert listed.keys() == set(asked), (provider, set(asked) - listed.keys())
        for name, schema in listed.items():
            try:
                check_schema(provider, schema)
            except Exception as error:
                raise AssertionError(f"in {name} for {provider}, with strict={strict}") from error
    print(len(names))


if __name__ == "__main__":
    main()
