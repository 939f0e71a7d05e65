-- wrk ... -- SHAPE SKILL BEARER KEY_PREFIX. Calls SKILL, checks every reply, and prints one line of JSON.
-- SHAPE is a key of BODIES. An empty BEARER sends no Authorization, and an empty KEY_PREFIX no idempotency key.

local ACCOUNTS = 1000
local BODIES = {
  call = '{"skill":"%s","arguments":{"a":19,"b":23}}',
  entity = '{"skill":"%s","arguments":{"a":19,"b":23,"account":%d}}',
  turn = [[{"role":"assistant","tool_calls":[{"id":"call_1","type":"function",]]
    .. [["function":{"name":"%s","arguments":"{\"a\":19,\"b\":23}"}}]}]],
  mcp = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"%s","arguments":{"a":19,"b":23}}}',
}

local threads = {}
wrong, example = 0, ""

function setup(thread)
  table.insert(threads, thread)
  thread:set("number", #threads)
end

function init(args)
  local shape, skill, bearer, prefix = args[1], args[2], args[3], args[4]
  wrk.method = "POST"
  wrk.body = BODIES[shape]:format(skill, 0)
  if shape == "mcp" then
    wrk.headers["Accept"] = "application/json, text/event-stream"
    wrk.headers["MCP-Protocol-Version"] = "2025-06-18"
  end
  wrk.headers["Content-Type"] = "application/json"
  if bearer ~= "" then wrk.headers["Authorization"] = "Bearer " .. bearer end

  local fixed, sent = wrk.format(), 0
  request = function()
    if prefix == "" then return fixed end
    sent = sent + 1
    wrk.headers["Idempotency-Key"] = prefix .. "-" .. number .. "-" .. sent
    if shape == "entity" then wrk.body = BODIES.entity:format(skill, math.random(ACCOUNTS)) end
    return wrk.format()
  end
end

function response(status, _, body)
  -- MCP may give the sum as JSON inside text.
  local right = status == 200 and body:find('"sum\\?": ?42}') and not body:find('"isError":true', 1, true)
  if not right or body:find('"replayed":true', 1, true) or body:find('"cached":true', 1, true) then
    wrong, example = wrong + 1, status .. " " .. body
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.timeout
  for _, thread in ipairs(threads) do
    failed = failed + thread:get("wrong")
    io.stderr:write(thread:get("example"))
  end
  print(string.format('{"replies":%d,"failed":%d,"seconds":%f,"p50_ms":%f,"p99_ms":%f}', summary.requests, failed,
    summary.duration / 1e6, latency:percentile(50) / 1e3, latency:percentile(99) / 1e3))
end
