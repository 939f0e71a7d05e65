from: {mcp: {command: [mcp-server-time], session: shared}}
expose:
  "*": {readonly: true}
