description: Refunds part or all of an order. Use it when a customer wants money back.
readonly: false
confirmation_required: params.amount > 200
parameters:
  type: object
  required: [user, order, amount]
  properties:
    user: {type: string, minLength: 1, description: The customer who placed the order., examples: [ann]}
    order: {type: integer, minimum: 1, description: The order's number., examples: [81]}
    amount: {type: number, exclusiveMinimum: 0, description: The amount in euros., examples: [19.99]}
