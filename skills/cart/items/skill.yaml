name: cart:query:items
version: 1.0.0
description: The products and quantities in a shopper's cart. Use when someone asks what their cart holds.
parameters:
  type: object
  required: [user]
  additionalProperties: false
  properties:
    user:
      type: string
      maxLength: 40
      description: The shopper's id, such as u-1.
readonly: true
calls_per_worker: 16
cache: 30s
depends_on: [carts]
shared_data: true
libraries: [../../shop]
permissions: {network: false}
tags: [cart]
applicable_scenes: [What is in my cart?, Show my basket, 我的购物车里有什么]
negative_examples: [Is everything in my cart in stock?]
