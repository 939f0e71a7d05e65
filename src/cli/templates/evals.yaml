# For `skillgate eval`. A new revision must also pass those with `arguments` before it serves.
cases:
  - {question: Greet Ada for me, expect_arguments: {name: Ada}}
  - {question: Write a greeting for Sam}
  - {arguments: {name: Ada}}
  - {question: What time is it?, reject_skill: "SKILL_NAME"}
  - {question: Convert 5 miles to kilometres, reject_skill: "SKILL_NAME"}
