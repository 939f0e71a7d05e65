cases:
  - {question: Is A-100 in stock?, expect_arguments: {sku: A-100}, expect_data: {in_stock: true}}
  - {question: Are the hiking boots sold out in Seattle?}
  - {question: 上海店的跑鞋还有库存吗}
  - {question: How much does the jacket cost?, reject_skill: "inventory:query:stock"}
  - {question: 这件夹克卖多少钱, reject_skill: "inventory:query:stock"}
  - {arguments: {sku: a-100, store: 上海}, expect_data: {quantity: 19}}
  - {arguments: {sku: Z-999}, expect_error: unknown_sku}
