description: Always fails.
readonly: true
run: {command: ["false"]}
