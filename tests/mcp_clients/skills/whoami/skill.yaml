description: Names its caller.
readonly: true
