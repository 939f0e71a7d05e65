description: Takes nothing and returns something other than an object.
readonly: true
output: {type: array, items: {type: integer}}
run: {command: [echo, "[2, 3, 5]"]}
