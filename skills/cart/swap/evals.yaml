cases:
  - {question: Swap A-102 for A-101 in the cart of u-2, expect_arguments: {old_sku: A-102, new_sku: A-101}}
  - {question: 把我购物车里的夹克换成抓绒的}
  - {question: Replace anything in my cart that is sold out, reject_skill: "cart:update:swap"}
  - {question: What is in my basket?, reject_skill: "cart:update:swap"}
  - {arguments: {user: u-2, old_sku: A-102, new_sku: A-101}}
