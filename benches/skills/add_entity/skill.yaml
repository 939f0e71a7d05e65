description: Adds two integers, as a write that keeps each account's calls in order.
parameters:
  type: object
  required: [account, a, b]
  properties:
    account: {type: integer, description: The account that the call is for.}
    a: {type: integer, description: The first number.}
    b: {type: integer, description: The second number.}
readonly: false
concurrency: {by: [account]}
