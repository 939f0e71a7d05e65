description: Gives the price of shipping.
readonly: true
run: {command: [echo, "600"]}
