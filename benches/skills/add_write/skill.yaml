description: Adds two integers, with all the bookkeeping of a write.
parameters:
  type: object
  required: [a, b]
  properties:
    a: {type: integer, description: The first number.}
    b: {type: integer, description: The second number.}
readonly: false
# Above the number of connections. Without it, a write runs one call at a time.
concurrency: 64
