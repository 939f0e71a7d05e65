name: date_utils
version: 1.0.0
description: >-
  Exact calendar answers: the days between two dates, the weekday of a date, or the date that a phrase means.
  Reads ISO dates and English or Chinese phrases. Use it instead of counting days yourself, and to learn today's date.
parameters:
  type: object
  required: [operation, date]
  additionalProperties: false
  properties:
    operation:
      type: string
      enum: [difference, weekday, parse]
      description: >-
        `difference` counts the days from `date` to `other_date`, `weekday` names the day of the week,
        and `parse` turns a phrase into an ISO date.
      x-aliases:
        difference: [diff, days_between, 相差, 间隔]
        weekday: [day_of_week, 星期几]
        parse: [resolve, 解析]
    date:
      type: string
      maxLength: 200
      description: One day, such as 2024-03-15, March 15 2024, today, last Friday, in 2 weeks, 昨天, 三天前 or 上周五.
    other_date:
      type: string
      maxLength: 200
      description: The day to count to, written like `date`. Needed for `difference`; the count is negative if it is earlier.
    today:
      type: string
      maxLength: 200
      description: The day that phrases count from, such as 2024-03-15. Leave it out to use the current day.
    timezone:
      type: string
      maxLength: 64
      description: The user's time zone, which decides the current day, such as Asia/Shanghai or +08:00.
readonly: true
calls_per_worker: 16
timeout: 5s
permissions: {network: false}
tags: [dates]
applicable_scenes:
  - How many days are left until March 1?
  - What day of the week was 2024-02-29?
  - 上周五是几号
  - 这两个日期相差几天
negative_examples:
  - Put a meeting in my calendar
  - 明天天气怎么样
trigger_keywords: [weekday, days between, 星期几, 几号, 相差几天]
