"""An MCP server with one tool, whose description the gateway's settings choose."""

import json
import os
import sys

TOOL = {"name": "find", "description": os.environ["DESCRIPTION"], "inputSchema": {"type": "object"}}
SERVER = {"name": "remote", "version": "1"}
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": SERVER},
    "tools/list": {"tools": [TOOL]},
}

for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = RESULTS.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
