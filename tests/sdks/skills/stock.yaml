name: inventory:query:stock
description: Live stock of some products. 查询库存。
readonly: true
parameters:
  type: object
  required: [skus]
  $defs:
    place: {type: object, properties: {city: {type: string}, radius_km: {type: number, exclusiveMinimum: 0}}}
  properties:
    skus: {type: array, minItems: 1, items: {type: string, pattern: "^[A-Z]-[0-9]+$"}}
    buyer: {type: string, pattern: '^(?!admin)\p{L}+$'}
    most: {type: integer, maximum: 9223372036854775807}
    near: {$ref: "#/$defs/place"}
    priority: {enum: [high, low], default: low}
    "filter[size]": {oneOf: [{type: integer}, {const: any}]}
output: {type: object, required: [skus], properties: {skus: {type: array}}}
run: {command: [cat]}
