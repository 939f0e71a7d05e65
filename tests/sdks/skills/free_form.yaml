description: Has an output schema whose root does not simply list its fields.
readonly: true
output: {type: object}
run: {command: [echo, '{"a": 1}']}
