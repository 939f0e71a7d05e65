description: Reports its progress three times.
readonly: true
