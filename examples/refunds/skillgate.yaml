skills: [examples/refunds/skills]

policies:
  - name: own-orders
    skills: [refund]
    when: params.user != context.on_behalf_of
    then: deny

budgets:
  - name: daily-refunds
    skills: [refund]
    sum: params.amount
    max: 1000
    every: 24h
