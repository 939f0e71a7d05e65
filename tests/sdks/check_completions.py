"""Checks a file of `[provider, request, reply]` against the official SDKs' types, and prints how many there are."""

import json
import sys
from pathlib import Path

import anthropic
from openai.types import chat, responses
from test_providers import check

TYPES = {
    "openai": (chat.completion_create_params.CompletionCreateParamsNonStreaming, chat.ChatCompletion),
    "openai-responses": (responses.response_create_params.ResponseCreateParamsNonStreaming, responses.Response),
    "anthropic": (anthropic.types.message_create_params.MessageCreateParamsNonStreaming, anthropic.types.Message),
}

exchanges = json.loads(Path(sys.argv[1]).read_text())
for provider, request, reply in exchanges:
    request_type, reply_type = TYPES[provider]
    check(request_type, request)
    check(reply_type, reply)
print(len(exchanges))
