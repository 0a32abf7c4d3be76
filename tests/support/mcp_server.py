"""An MCP server with three tools, on standard input and output."""

import json
import sys

WORD = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOLS = {"shout": str.upper, "reverse": lambda word: word[::-1], "measure": len}


def answer(method, params):
    if method == "initialize":
        return {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "words", "version": "1"},
        }
    if method == "tools/list":
        return {"tools": [{"name": one, "description": one, "inputSchema": WORD} for one in TOOLS]}
    if method == "tools/call":
        result = TOOLS[params["name"]](params["arguments"]["word"])
        return {"content": [{"type": "text", "text": str(result)}]}
    return None


for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        result = answer(message["method"], message.get("params"))
        unknown = {"error": {"code": -32601, "message": "no such method"}}
        reply = {"result": result} if result else unknown
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
