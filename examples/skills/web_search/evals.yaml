cases:
  - {question: Search the web for the latest Rust release}
  - {question: Look up news about the election online}
  - {question: 上网搜索一下今天的新闻}
  - {question: Send an email to my manager, reject_skill: web_search}
  - {question: Good night, expect_skill: null}
