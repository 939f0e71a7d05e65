# The scenarios that are expected to fail. One that passes fails the run too.
server:
  # Of the files that a call makes, only images are in its result. The model gets the id, name and size of any other.
  - tools-call-audio
  - tools-call-embedded-resource
  - tools-call-mixed-content
  # These ask for `test://` resources, and the gateway has only the files of packages, under `skill://`.
  - resources-read-text
  - resources-read-binary
  - resources-templates-read
  # A skill is a tool or a package, so there are no prompts, and no arguments of theirs to complete.
  - completion-complete
  - prompts-list
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-embedded-resource
  - prompts-get-with-image
  # An edit to a package is announced as a change of the list, so there is nothing to subscribe to.
  - resources-subscribe
  - resources-unsubscribe
  # What a skill logs is for operators, and stays in its record.
  - logging-set-level
  - tools-call-with-logging
  # The gateway asks a client for nothing but an approval, which is one checkbox.
  - tools-call-sampling
  - elicitation-sep1034-defaults
  - elicitation-sep1330-enums
