cases:
  - {question: What does C-300 cost?, expect_arguments: {sku: C-300}, expect_data: {unit_price: "12.99"}}
  - {question: Do I get a discount on fifty water bottles?}
  - {question: 登山靴的价格是多少}
  - {question: Is the rain jacket available?, reject_skill: "inventory:query:price"}
  - {question: 这个水壶有货吗, reject_skill: "inventory:query:price"}
  - {arguments: {sku: A-100, quantity: 5}, expect_data: {percent_off: 10, total: "400.50"}}
