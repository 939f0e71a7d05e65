description: Returns a line of text.
readonly: true
run: {command: [echo, A line of text.]}
