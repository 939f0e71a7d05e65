name: email_send
version: 1.0.0
description: Sends one plain-text email, once a person has approved it. A sent email cannot be recalled.
parameters:
  type: object
  required: [to, subject, body]
  additionalProperties: false
  properties:
    to:
      type: array
      minItems: 1
      maxItems: 20
      items: {type: string, maxLength: 254}
      description: The recipients, one bare address each, such as ["orders@example.com"].
    subject:
      examples: [Your order has shipped]
      type: string
      minLength: 1
      maxLength: 200
      description: The subject, on one line.
    body:
      examples: [It should arrive on Friday.]
      type: string
      minLength: 1
      maxLength: 100000
      description: The whole message as plain text, with its greeting and signature.
    cc:
      examples: [[team@example.com]]
      type: array
      maxItems: 20
      items: {type: string, maxLength: 254}
      description: Addresses that get a copy, visible to all recipients.
readonly: false
# Emails to the same recipients keep their order, and a slow one holds up no other.
concurrency: {by: [to]}
calls_per_worker: 16
confirmation_required: true
risk: high
timeout: 60s
secrets: [SMTP_PASSWORD]
permissions: {network: true}
tags: [email]
applicable_scenes:
  - Email the report to the finance team
  - 给客户发一封邮件
negative_examples:
  - Draft an email for me to look at
  - 查看我的收件箱
trigger_keywords: [send email, 发邮件]
