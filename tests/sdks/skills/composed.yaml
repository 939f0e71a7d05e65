description: Has an output schema whose root does not simply list its fields.
readonly: true
output:
  type: object
  properties: {a: {type: integer}}
  allOf: [{$ref: "#/$defs/more"}]
  oneOf: [{properties: {c: {type: integer}}, required: [c]}, {required: [d]}]
  $defs: {more: {properties: {b: {type: integer}}}}
run: {command: [echo, '{"a": 1, "b": 2, "c": 3}']}
