description: Credits an order.
readonly: false
idempotency: {by: [order]}
parameters: [{name: order, type: integer}]
