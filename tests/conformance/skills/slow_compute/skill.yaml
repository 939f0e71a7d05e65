description: Takes as long as it is told to.
readonly: true
parameters: {properties: {seconds: {type: number, default: 1}}}
