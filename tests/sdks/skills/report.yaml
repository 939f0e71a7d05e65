description: Returns a large result that has an output schema.
readonly: true
output: {type: object, required: [text], properties: {text: {type: string}}}
run: {command: [sh, -c, 'printf "{\"text\": \"%030000d\"}" 0']}
