description: Adds two integers.
parameters:
  type: object
  required: [a, b]
  properties:
    a: {type: integer, description: The first number.}
    b: {type: integer, description: The second number.}
readonly: true
