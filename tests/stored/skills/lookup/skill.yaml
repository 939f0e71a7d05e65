description: Looks up an order.
readonly: true
parameters: [{name: size, type: integer, default: 1}, {name: pin, sensitive: true}]
