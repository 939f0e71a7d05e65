name: inventory:query:stock
version: 1.0.0
description: Units of one product in stock, by store and size. Use when someone asks whether an item is available.
parameters:
  type: object
  required: [sku]
  additionalProperties: false
  properties:
    sku:
      type: string
      maxLength: 40
      description: The product code, such as A-100.
    store:
      type: string
      enum: [london, seattle, shanghai]
      description: Count only this store. Leave it out to count all of them.
      x-aliases: {london: [伦敦], seattle: [西雅图], shanghai: [上海]}
    size:
      type: string
      maxLength: 10
      description: Count only this size, such as 42 or M. Leave it out to count all of them.
output:
  type: object
  required: [sku, in_stock, quantity, locations]
  properties:
    sku: {type: string}
    in_stock: {type: boolean}
    quantity: {type: integer}
    locations: {type: array}
readonly: true
calls_per_worker: 16
timeout: 5s
libraries: [../../shop]
permissions: {network: false}
tags: [inventory]
applicable_scenes:
  - Is it in stock?
  - Do you have these in a 42?
  - 还有货吗
  - 这双鞋还有码吗
negative_examples:
  - How much is it?
  - 这个多少钱
  - Are all the items in my cart in stock?
  - 购物车里的东西都有货吗
trigger_keywords: [stock, available, sold out, 库存, 有货, 缺货]
