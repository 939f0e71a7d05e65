cases:
  - {question: Fix the cart of u-2 by replacing what is sold out, expect_arguments: {user: u-2}}
  - {question: 帮我把购物车里缺货的商品替换掉}
  - {question: Is all of my cart in stock?, reject_skill: "cart:update:replenish"}
  - {question: Swap my jacket for the fleece, reject_skill: "cart:update:replenish"}
  - {arguments: {user: u-2}}
