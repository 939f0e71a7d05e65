cases:
  - {question: Why did the cart of u-9 disappear?, expect_arguments: {user: u-9}}
  - {question: 我的购物车为什么不见了}
  - {question: Show me my basket, reject_skill: "cart:explain:missing"}
  - {question: Why is the sky blue?, expect_skill: null}
  - {arguments: {user: U-1}, expect_data: {has_cart: false}}
