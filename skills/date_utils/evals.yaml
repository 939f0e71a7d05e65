cases:
  - {question: "Which weekday is July 4, 2030?", expect_arguments: {operation: weekday}}
  - {question: How many days are there between March 1 and Christmas?}
  - {question: 三天前是几号}
  - {question: Book a meeting room for me, reject_skill: date_utils}
  - {question: Tell me a joke, expect_skill: null}
  - {arguments: {operation: weekday, date: "2024-02-29"}, expect_data: {weekday: Thursday}}
  - {arguments: {operation: parse, date: 上周五, today: "2024-03-13"}, expect_data: {date: "2024-03-08"}}
  - {arguments: {operation: parse, date: someday}, expect_error: skill_error}
