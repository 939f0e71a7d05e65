name: "SKILL_NAME"
from: SKILL_SOURCE
# Only what matches a name or a glob here is served. Each entry takes the keys of a manifest.
expose:
  "*": {}
  # Say which functions change nothing, so that they may be retried, and which have an effect:
  # "get_*": {readonly: true}
  # refund: {readonly: false, confirmation_required: true}
  # main: false
