description: Needs an approval, which the client is asked for.
readonly: true
confirmation_required: true
run: {command: [echo, Approved.]}
