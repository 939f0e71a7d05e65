cases:
  - {question: Which products sold the most last quarter?}
  - {question: List all orders that were shipped}
  - {question: 统计一下每个类别的商品数量}
  - {question: Delete order 85, reject_skill: sql_query}
  - {question: Is A-101 in stock?, reject_skill: sql_query}
  - {arguments: {query: "SELECT count(*) FROM orders WHERE store = ?", params: [london]}, expect_data: {rows: [[2]]}}
  - {arguments: {query: DELETE FROM orders}, expect_error: skill_error}
