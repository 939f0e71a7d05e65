description: Prints to its logs, which must not reach the client.
readonly: true
run: {command: [sh, -c, "echo log >&2; echo done"]}
