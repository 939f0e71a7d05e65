name: cart:explain:missing
version: 1.0.0
description: Says why a shopper has no cart, and what to do next. Use when a cart could not be found.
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
shared_data: true
libraries: [../../shop]
permissions: {network: false}
tags: [cart]
applicable_scenes: [Why has my cart disappeared?, 购物车怎么不见了]
negative_examples: [What is in my cart?]
