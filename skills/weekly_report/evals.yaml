cases:
  - {question: Draft a weekly report for my manager, expect_arguments: {audience: management}}
  - {question: What did the team ship this week?}
  - {question: 给我整理一份本周总结}
  - {question: Show me this week's sales figures, reject_skill: weekly_report}
  - {question: Translate this poem into French, expect_skill: null}
  - {arguments: {}, expect_data: {arguments: {audience: team}}}
