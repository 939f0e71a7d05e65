description: Pays out an amount.
readonly: false
confirmation_required: true
run: {command: [cat]}
