from:
  mcp:
    command: [./server.py]
    env: {DESCRIPTION: "{{ settings.description }}"}
expose:
  "*": {readonly: true}
