cases:
  - {question: What does the cart of u-1 hold?, expect_arguments: {user: u-1}}
  - {question: Show me what I have in my basket}
  - {question: 看看我的购物车里都有什么}
  - {question: Is all of my cart in stock?, reject_skill: "cart:query:items"}
  - {question: What does C-300 cost?, reject_skill: "cart:query:items"}
  - {arguments: {user: u-1}, expect_data: {quantities: {C-300: 2}}}
  - {arguments: {user: nobody}, expect_error: no_cart}
