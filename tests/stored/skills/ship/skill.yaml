description: Ships an order, and dies.
readonly: false
