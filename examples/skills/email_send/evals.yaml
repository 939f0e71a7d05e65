cases:
  - {question: Send an email to team@example.com saying that the release is out}
  - {question: Email the report to my manager}
  - {question: 给客户发一封邮件}
  - {question: Search the web for hiking trails, reject_skill: email_send}
  - {question: Read my inbox, reject_skill: email_send}
  - {arguments: {to: [team@example.com], subject: Release, body: It is out.}}
