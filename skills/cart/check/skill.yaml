name: cart:check:stock
version: 1.0.0
description: Stock for every item in a shopper's cart. Use when someone asks whether their whole cart is available.
parameters:
  type: object
  required: [user]
  additionalProperties: false
  properties:
    user:
      type: string
      maxLength: 40
      description: The shopper's id, such as u-1.
tags: [cart]
applicable_scenes: [Is everything in my cart in stock?, 购物车里的东西都有货吗]
negative_examples: [Is it in stock?, What is in my cart?, 还有货吗]
trigger_keywords: [cart stock, cart available]
pipeline:
  - skill_id: cart:query:items
    output_alias: cart
    error_branch: [{skill_id: cart:explain:missing}]
  - skill_id: inventory:query:stock
    when: cart.data.skus | length > 0
    for_each: "{{ cart.data.skus }}"
    output_alias: stock
    input_template: {sku: "{{ item }}"}
returns: {stock: "{{ stock.data }}"}
