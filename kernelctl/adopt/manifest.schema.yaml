$schema: http://json-schema.org/draft-07/schema#
title: kernelctl manifest
definitions:
  name: &name {type: string, pattern: "^[A-Za-z_][A-Za-z0-9_]{0,63}$"}
  value: &value {type: [string, number, boolean]}
  values: &values {type: [array, string, number, boolean], items: *value, minItems: 1, uniqueItems: true}
  expression: &expression {type: [string, number, boolean]}
  expressions: &expressions {type: [array, string, number], items: *expression}
  texts: &texts {type: [array, string], items: {type: string}}
  hook: &hook {type: string, pattern: "\\.py:\\w+$"}
  named: &named {type: [object, "null"], propertyNames: *name}
  closed: &closed {type: object, additionalProperties: false}
  rules: &rules
    type: [array, string, object, "null"]
    items: &rule {type: [string, number, boolean, object], maxProperties: 1, additionalProperties: {type: string}}
  tensor: &tensor {type: string, pattern: "^(in|out|inout)\\s+\\w+\\s*\\[[\\s\\S]*\\]\\s*$"}
  tolerance: &tolerance
    anyOf:
      - const: exact
      - {<<: *closed, required: [relative, of_scale], properties: {relative: *expression, of_scale: *expression}}
  launch:
    <<: *closed
    properties:
      <<: &launch
        source: {type: string, description: "The CUDA file, relative to this one."}
        entry: {type: string, description: "The kernel's C++ name, which may be a template instance: ns::f<{TILE}>."}
        grid: {<<: *expressions, description: Up to three extents in blocks.}
        block: {<<: *expressions, description: Up to three extents in threads.}
        cluster: {<<: *expressions, description: Up to three extents in blocks.}
        shared: {<<: *expression, description: "Bytes of dynamic shared memory. It may use C++ types: sizeof(Tile<{M}>)."}
        args: {<<: *texts, description: "In order: tensors, workspaces, maps, i32(m), f32(alpha), dim3(m, n), struct(...)."}
        constants: {<<: *named, additionalProperties: *name, description: A __constant__ symbol to its tensor.}
        pdl: {type: boolean, description: Launch with programmatic dependent launch.}
        cooperative: {type: boolean, description: All blocks run at once. Limit the grid to resident_blocks.}
      when: {<<: *expression, description: The launch happens only if this holds.}
  cuda_reference:
    <<: *closed
    properties: &program
      <<: *launch
      extends: {<<: *name, description: "A sibling whose keys this one inherits. let, defines and tensor_maps merge."}
      compiler: {enum: [nvrtc, nvcc], description: nvcc builds sources that have host code. The default is nvrtc.}
      include: {<<: *texts, description: Folders of headers.}
      flags: {<<: *texts, description: Compiler options.}
      defines:
        <<: *named
        description: "Macros: text, or {value: EXPRESSION} of compile-time values."
        additionalProperties:
          anyOf:
            - type: [string, number, boolean, "null"]
            - {<<: *closed, required: [value], properties: {value: *expression}}
      let: {<<: *named, additionalProperties: *expression, description: "Named expressions, in any order."}
      launches:
        description: Several launches in order. Keys beside this one are their defaults.
        type: array
        minItems: 1
        items: {$ref: "#/definitions/launch"}
      workspaces:
        <<: *named
        description: Memory that a call needs beside its tensors.
        additionalProperties:
          <<: *closed
          required: [kind, bytes]
          properties: {kind: {enum: [scratch, zeroed, self_resetting]}, bytes: *expression}
  variant:
    <<: *closed
    anyOf: [{required: [extends]}, {required: [launches]}, {required: [source, entry, grid, block, args]}]
    properties:
      <<: *program
      targets: {<<: *values, description: "Where it builds, such as [sm90], or sm80+ for that and later."}
      params:
        <<: *named
        description: The tunables, each with the values to try.
        additionalProperties:
          anyOf:
            - *values
            - <<: *closed
              required: [values]
              properties: {values: *values, scope: {enum: [macro, constexpr, template, runtime]}}
      default: {<<: *named, additionalProperties: *value, description: The config to use with no table.}
      fast: {<<: *named, additionalProperties: {<<: *values, minItems: 0}, description: The values that --fast keeps.}
      require: {<<: *rules, description: "What is legal: conditions, each alone or as `condition: message`."}
      consider: {<<: *rules, description: "What, of the legal, is worth measuring."}
      cost: {<<: *expression, description: "Estimated microseconds, for --timing model."}
      summation:
        <<: *closed
        description: What decides the order of summation, for --batch-invariant.
        properties: {family: *name, params: *texts, when: *expression}
      tensor_maps:
        <<: *named
        description: TMA descriptors, outermost dimension first.
        additionalProperties:
          <<: *closed
          anyOf: [{required: [extends]}, {required: [tensor, box]}]
          properties:
            extends: {<<: *name, description: "Another map of this variant, whose keys this one inherits."}
            tensor: *name
            box: *expressions
            swizzle: *expression
            shape: *expressions
            strides: *expressions
            type: *name
            promotion: {enum: [0, 64, 128, 256]}
<<: *closed
required: [name, problem, tensors, reference, tolerance, variants]
properties:
  format: {enum: [1, 2], description: "Format 2 adds extends, and the keys fragments, let, rules and structs."}
  fragments: {<<: *texts, description: "Files of shared let, rules and structs: beside this one, or in kernels/include."}
  let: {<<: *named, additionalProperties: *expression, description: Named expressions for the whole manifest.}
  rules:
    <<: *named
    description: Conditions that require and consider can list by name.
    additionalProperties: *rule
  structs:
    type: [object, "null"]
    description: "Structs that args can use by name, as in matrix(a). Each maps its members to arguments."
    propertyNames: {pattern: "^[A-Za-z_]\\w*\\s*(\\([\\w\\s,]*\\))?$"}
    additionalProperties: {type: object, minProperties: 1, propertyNames: *name, additionalProperties: *texts}
  name: {<<: *name, description: Names the kernel's tables and its C++ function.}
  problem:
    <<: *named
    description: "What callers vary: `int`, `hint`, or a list of compile-time choices."
    additionalProperties:
      anyOf:
        - enum: &sizes [int, hint]
        - &choices {type: array, minItems: 1, uniqueItems: true, items: {type: [string, integer, boolean]}}
        - <<: *closed
          required: [type]
          properties:
            type: *choices
            from_strides: {<<: *expression, description: The choice that a Python call's strides imply.}
            borrows: {type: [boolean, object], description: "An untuned choice may run the first one's configs, or those of the one that it maps to."}
        - <<: *closed
          required: [type]
          properties: {type: {enum: *sizes}, default: *expression, selects: {type: boolean}}
  tensors:
    <<: *named
    description: Each as `in f32[m, n]`, with the role in, out or inout.
    additionalProperties:
      anyOf:
        - *tensor
        - <<: *closed
          anyOf: [{required: [extends]}, {required: [type]}]
          properties:
            extends: {<<: *name, description: "Another tensor, whose keys this one inherits."}
            type: *tensor
            strides: {<<: *expressions, description: "In elements: an expression, any, or any(EXPR)."}
            align: {enum: [1, 2, 4, 8, 16, 32, 64, 128, 256]}
            fill: {type: string, description: "normal(mean, deviation), range(low, high), permutation or file.py:f."}
            when: {<<: *expression, description: The tensor exists only if this holds.}
            batched: {type: boolean, description: A Python call may leave out the first axis.}
            may_alias: {<<: *texts, description: The inputs that a caller may pass again as this output.}
            inside:
              <<: *closed
              description: The input whose buffer this one shares when it is measured, and the offset there in elements.
              required: [tensor, offset]
              properties: {tensor: *name, offset: *expression}
  scalars:
    <<: *named
    description: Run-time numbers that no config depends on.
    additionalProperties:
      anyOf:
        - enum: [float, int, bool]
        - <<: *closed
          required: [type]
          properties: {type: {enum: [float, int, bool]}, default: {type: [number, boolean]}, test: {type: [number, boolean]}}
  require: {<<: *rules, description: Conditions on a call. One that breaks them is refused.}
  data: {<<: *texts, description: "The files that the Python hooks read, which --cluster sends."}
  batch_sizes: {<<: *texts, description: "The sizes that count independent rows, for --batch-invariant."}
  work: {<<: *closed, properties: {flops: *expression, bytes: *expression}, description: "Of one call, for rates."}
  inputs: {<<: *hook, description: "file.py:function, for inputs that depend on each other."}
  reference:
    description: "file.py:function, the launch keys of a CUDA kernel, {trust: CONFIG}, or unverified."
    anyOf:
      - *hook
      - $ref: "#/definitions/cuda_reference"
      - {<<: *closed, required: [trust], properties: {trust: {<<: *named, additionalProperties: *value}, variant: *name}}
      - const: unverified
  peer_reference:
    description: A reference whose scales allow for what the peers round. They then get no other slack.
    anyOf: [*hook, {$ref: "#/definitions/cuda_reference"}]
  tolerance:
    description: exact, or {relative, of_scale}, or one of these for each output.
    anyOf: [*tolerance, {type: object, minProperties: 1, additionalProperties: *tolerance}]
  specialize:
    type: object
    description: A problem value that is text, and the function that turns it into another manifest.
    required: [key, hook]
    additionalProperties: false
    properties: {key: {type: string}, hook: *hook}
  specializes: {type: object, description: "Written by kernelctl: the kernel and the text that this manifest was made from."}
  headers: {type: object, additionalProperties: {type: string}, description: "Generated headers, by the name that sources include."}
  peers: {<<: *named, additionalProperties: *hook, description: "Other implementations, for bench."}
  variants:
    <<: *named
    type: object
    minProperties: 1
    description: Implementations that compete in one table.
    additionalProperties: {$ref: "#/definitions/variant"}
