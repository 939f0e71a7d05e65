name: "SKILL_NAME"
version: 0.1.0
# A model chooses by this text. Say what the skill does, and when to use it.
description: Summarizes a text in a few sentences. Use when the user wants the gist of something long.
negative_examples: [Translate this text]
parameters:
  type: object
  required: [text]
  properties:
    # For a long document, write `type: file`, so that the agent need not read it.
    text: {type: string, description: The text to summarize}
# The answer is text, unless `output` gives it a schema. Without `model`, the first one that the skill may use answers.
run: {prompt: prompt.md}
