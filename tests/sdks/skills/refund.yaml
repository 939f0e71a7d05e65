description: Refunds an order.
readonly: false
parameters: {type: object, required: [order], properties: {order: {type: integer}}}
run: {command: [cat]}
