name: inventory:query:substitute
version: 1.0.0
description: The nearest product in price, of the same kind, that can be had. Use when someone wants an alternative.
parameters:
  type: object
  required: [sku]
  additionalProperties: false
  properties:
    sku:
      type: string
      maxLength: 40
      description: The product to find an alternative to, such as A-102.
readonly: true
calls_per_worker: 16
timeout: 5s
libraries: [../../shop]
permissions: {network: false}
tags: [inventory]
applicable_scenes: [Is there something similar?, What could I buy instead?, 有类似的商品吗]
negative_examples: [Is it in stock?]
trigger_keywords: [alternative, substitute, 替代]
