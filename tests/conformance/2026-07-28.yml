# The scenarios and checks that are expected to fail. One that passes fails the run too.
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
  - caching:sep-2549-prompts-list-caching-hints
  - input-required-result-non-tool-request
  # The gateway asks a client for nothing but an approval. These want a model's answer, roots, or a form's field of their own.
  - input-required-result-basic-elicitation
  - input-required-result-basic-sampling
  - input-required-result-basic-list-roots
  - input-required-result-multiple-input-requests
  - input-required-result-multi-round
  - input-required-result-capability-check
  - input-required-result-ignore-extra-params
  # No tool demands a capability. A client that has no forms or tasks is served without them.
  - server-stateless:sep-2575-server-rejects-undeclared-capability
  - server-stateless:sep-2575-missing-capability-http-400
  # It needs a tool that changes the tool list, which no skill can. tests/sdks covers the notice.
  - server-stateless:sep-2575-server-sends-tools-list-changed-on-subscription
