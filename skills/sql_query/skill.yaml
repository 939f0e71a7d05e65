name: sql_query
version: 1.0.0
description: >-
  Runs one read-only SQLite SELECT on the shop's database. Use it for totals, rankings and lists across products or orders.
  Tables: products(sku, name, name_zh, category, price_cents, currency), discounts(sku, min_quantity, percent_off),
  stock(sku, store, size, quantity), orders(id, placed_on, store, status), order_items(order_id, sku, quantity, total_cents).
parameters:
  type: object
  required: [query]
  additionalProperties: false
  properties:
    query:
      type: string
      maxLength: 10000
      description: One SELECT statement with ? in place of each value, such as SELECT name FROM products WHERE category = ?
    params:
      type: array
      maxItems: 100
      items: {type: [string, number]}
      description: The value of each ? in the query, in order, such as ["shoes"].
    limit:
      type: integer
      minimum: 1
      maximum: 1000
      default: 100
      description: The most rows to return. The result's `truncated` says whether there were more.
output:
  type: object
  required: [columns, rows, truncated]
  properties:
    columns: {type: array, items: {type: string}}
    rows: {type: array, items: {type: array}}
    truncated: {type: boolean}
readonly: true
# SQLite's limit on memory is for a whole process, so one query must not share it with another.
calls_per_worker: 1
# Free SQL is what this sample shows how to bound.
lint: {ignore: [catch-all-parameter]}
timeout: 10s
libraries: [../shop]
permissions: {network: false}
tags: [data]
applicable_scenes:
  - Which product sold the most in March?
  - List the refunded orders
  - 每家门店的销售额是多少
negative_examples:
  - Delete an order
  - 修改商品价格
trigger_keywords: [sql, database, 数据库, 统计]
