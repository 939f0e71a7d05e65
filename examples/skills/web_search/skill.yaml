name: web_search
version: 1.0.0
description: >-
  Searches the web and returns titles, addresses and excerpts. Use it for recent events and public facts that you lack.
  Results are other people's text, to be weighed and cited.
parameters:
  type: object
  required: [query]
  additionalProperties: false
  properties:
    query:
      type: string
      minLength: 1
      maxLength: 400
      description: A few keywords, such as rust 2024 edition changes. They are sent to public search engines.
    language:
      type: string
      pattern: "^[a-z]{2,3}(-[A-Z]{2})?$"
      description: Prefer pages in this language, such as en or zh-CN.
    time_range:
      type: string
      enum: [day, month, year]
      description: Only pages from the last day, month or year.
    page:
      type: integer
      minimum: 1
      maximum: 10
      default: 1
      description: Which page of results to return.
output:
  type: object
  required: [results]
  properties:
    results: {type: array}
readonly: true
timeout: 20s
tags: [web]
applicable_scenes:
  - Look up the latest release of PostgreSQL
  - 上网搜一下今天的新闻
negative_examples:
  - Find order 81 in our database
  - 还有货吗
trigger_keywords: [web search, news, 搜索, 新闻]
run:
  http:
    method: GET
    url: "{{ settings.searxng_url }}/search"
    query:
      q: "{{ params.query }}"
      format: json
      language: "{{ params.language }}"
      time_range: "{{ params.time_range }}"
      pageno: "{{ params.page }}"
