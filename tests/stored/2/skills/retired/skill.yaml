description: Is switched off.
readonly: true
run: {command: [echo, "1"]}
