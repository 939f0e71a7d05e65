description: Has schemas and a result that a client's own validator would refuse.
readonly: true
parameters:
  type: object
  properties: {anything: true, rows: {type: integer, default: 1}}
  oneOf: [{required: [anything]}, {not: {required: [anything]}}]
output:
  type: object
  required: [at, rows]
  properties:
    at: {type: string, format: date-time}
    link: {type: string, format: uri}
    price: {type: number, multipleOf: 0.01}
    pair: {type: array, prefixItems: [{type: integer}, {type: string}], items: false}
    constructor: {type: string}
    anything: true
    rows: {type: array}
