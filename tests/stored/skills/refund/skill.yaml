description: Refunds an order.
readonly: false
confirmation_required: true
