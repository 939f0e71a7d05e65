description: Reports its progress, and takes as long as it is told to.
readonly: true
parameters: {properties: {seconds: {type: number, default: 0}}}
