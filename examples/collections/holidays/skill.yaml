from: {openapi: api.yaml, url: "http://127.0.0.1:8000"}
expose:
  "*": {}
