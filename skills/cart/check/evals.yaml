cases:
  - {question: Is the whole cart of u-1 in stock?, expect_arguments: {user: u-1}}
  - {question: Are all the items in my cart available?}
  - {question: 我购物车里的商品都还有货吗}
  - {question: Is A-100 in stock?, reject_skill: "cart:check:stock"}
  - {question: Show me my basket, reject_skill: "cart:check:stock"}
  - {arguments: {user: u-1}, expect_data: {stock: [{sku: A-100}, {sku: C-300}]}}
  - {arguments: {user: nobody}, expect_data: {has_cart: false}}
