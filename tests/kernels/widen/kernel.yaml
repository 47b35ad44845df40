# The three ways in which attention_decode widens bytes. One is what sm80 runs, here on any GPU.
name: widen
problem:
  words: int
tensors:
  packed: {type: "in u8[words, 4]", align: 4}
  wide: {type: "out f16[3, words, 4]", align: 8}
reference: reference.py:widen
tolerance: exact
inputs: reference.py:every_byte_in_every_place
variants:
  all:
    source: widen.cu
    entry: widen_all
    include: [../../../kernels/attention_decode]
    grid: 1
    block: words
    args: packed, wide
