$schema: http://json-schema.org/draft-07/schema#
title: kernelctl workload
anyOf:
  - $ref: "#/definitions/rows"
  - type: object
    required: [format, problems]
    additionalProperties: false
    properties:
      format: {const: 1}
      problems: {$ref: "#/definitions/rows"}
definitions:
  value: {type: [integer, string, boolean], minimum: 0}
  rows:
    type: array
    minItems: 1
    items:
      type: object
      required: [kernel]
      properties:
        kernel: {type: string, description: "A built-in kernel's name, or a folder relative to this file."}
        sms: {type: integer, minimum: 1, description: Use at most this many SMs.}
      additionalProperties:
        description: A problem value, or a list of them. Lists multiply out.
        anyOf:
          - $ref: "#/definitions/value"
          - {type: array, minItems: 1, items: {$ref: "#/definitions/value"}}
