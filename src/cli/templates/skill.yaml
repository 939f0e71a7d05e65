name: "SKILL_NAME"
version: 0.1.0
# A model chooses by this text. Say what the skill does, and when to use it.
description: Greets a person by name. Use when the user asks for a greeting.
negative_examples: [Say goodbye]
parameters:
  type: object
  properties:
    name: {type: string, default: world, maxLength: 100, description: Who to greet}
# true: it changes nothing, so it may be retried. Write false as soon as it has an effect.
readonly: true
timeout: 15s
# One process serves this many calls at once. Write 1 if they share something that is not safe to, such as a connection.
calls_per_worker: 32
