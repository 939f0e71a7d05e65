name: cart:update:replenish
version: 1.0.0
description: Replaces all that is sold out in a cart with substitutes. Use when the shopper asks to fix their cart.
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
applicable_scenes: [Replace whatever is sold out in my cart, 把购物车里缺货的都替换掉]
negative_examples: [Is everything in my cart in stock?]
trigger_keywords: [fix cart, replace cart]
pipeline:
  - skill_id: cart:query:items
    output_alias: cart
  - skill_id: inventory:query:stock
    for_each: cart.data.skus
    output_alias: stock
    input_template: {sku: "{{ item }}"}
  - skill_id: inventory:query:substitute
    for_each: stock.data | rejectattr("in_stock")
    output_alias: offers
    input_template: {sku: "{{ item.sku }}"}
  - skill_id: cart:update:swap
    for_each: offers.data | selectattr("substitute")
    output_alias: swaps
    input_template: {user: "{{ params.user }}", old_sku: "{{ item.sku }}", new_sku: "{{ item.substitute }}"}
  - skill_id: cart:query:items
    output_alias: after
returns: {swapped: "{{ swaps.data }}", cart: "{{ after.data.quantities }}"}
