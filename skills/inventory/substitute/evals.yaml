cases:
  - {question: Is there an alternative to A-102?, expect_arguments: {sku: A-102}}
  - {question: Suggest something similar to the hiking boots}
  - {question: 有没有可以替代这双靴子的商品}
  - {question: Is B-200 in stock?, reject_skill: "inventory:query:substitute"}
  - {question: What is the capital of Peru?, expect_skill: null}
  - {arguments: {sku: A-102}, expect_data: {substitute: A-100}}
