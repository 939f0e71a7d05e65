description: Adds two integers after 100 ms, as if it had asked a database or an API.
parameters:
  type: object
  required: [a, b]
  properties:
    a: {type: integer, description: The first number.}
    b: {type: integer, description: The second number.}
readonly: true
calls_per_worker: 256
