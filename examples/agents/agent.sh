#!/usr/bin/env bash
# An agent on any OpenAI-compatible server, with Skillgate's skills as its tools. Needs curl and jq.
#
# Usage: ./agent.sh "QUESTION"
set -euo pipefail

question=${*:-What weekday is 2024-02-29, and how long until Christmas?}
# OpenAI's own reasoning models take tools in this API only with reasoning off, and some not even then.
[[ -n ${MODEL:-} ]] || { MODEL=gpt-5.6-sol; EFFORT=${EFFORT:-none}; }
conversation=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')

request() {
  local body
  body=$(curl -sS --fail-with-body -H 'Content-Type: application/json' "$@") || { echo "$body" >&2; return 1; }
  printf '%s\n' "$body"
}

gateway() {
  request "${SKILLGATE_URL:-http://127.0.0.1:8080}$1?provider=openai" -H "X-Conversation-Id: $conversation" \
    ${SKILLGATE_KEY:+-H "Authorization: Bearer $SKILLGATE_KEY"} "${@:2}"
}

model() {
  request "${OPENAI_BASE_URL:-https://api.openai.com/v1}/chat/completions" \
    -H "Authorization: Bearer $OPENAI_API_KEY" --data-binary @-
}

# 1. Fetch the tools.
chat=$(gateway /tools | jq --arg model "$MODEL" --arg effort "${EFFORT:-}" --arg question "$question" \
  '{model: $model, tools, messages: [{role: "user", content: $question}]}
   + if $effort == "" then {} else {reasoning_effort: $effort} end')

for turn in {1..10}; do
  response=$(model <<<"$chat")
  reply=$(jq '.choices[0].message' <<<"$response")
  if jq -e '.tool_calls | length == 0' <<<"$reply" >/dev/null; then
    jq -r .content <<<"$reply"
    exit
  fi

  # 2. Post the whole response, whose stop reason says whether its calls may run.
  #    Sent again under the same key, a turn repeats no write.
  results=$(gateway /invoke -H "Idempotency-Key: $conversation-$turn" --data-binary @- <<<"$response")

  # 3. Append the results, after the whole message: some servers want its `reasoning_content` back.
  chat=$(jq -s '.[0].messages += [.[1]] + .[2].messages | .[0]' <<<"$chat $reply $results")
done
echo "The model gave no answer in 10 turns." >&2
exit 1
