name: cart:update:swap
version: 1.0.0
description: Swaps one named product in a cart for another. Use when the shopper has chosen the new product.
parameters:
  type: object
  required: [user, old_sku, new_sku]
  additionalProperties: false
  properties:
    user:
      type: string
      maxLength: 40
      description: The shopper's id, such as u-1.
    old_sku:
      type: string
      maxLength: 40
      description: The product to take out, such as A-102.
    new_sku:
      type: string
      maxLength: 40
      description: The product to put in, such as A-100.
# All carts are in one file, so the calls run one at a time. With a row for each: `concurrency: {by: [user]}`.
readonly: false
depends_on: [carts]
shared_data: true
libraries: [../../shop]
permissions: {network: false}
tags: [cart]
applicable_scenes: [Swap this item in my cart for that one, 把购物车里的商品换成另一款]
negative_examples: [Replace whatever is sold out in my cart]
trigger_keywords: [swap, 换成]
