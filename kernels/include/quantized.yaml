# What the manifests that read a packed weight share. It mirrors quantized.cuh, and docs/quantized.md has the layout.
format: 2
let:
  column_bits: 8 * rows8 + 6 * rows6 + 5 * rows5 + 4 * rows4 + 3 * rows3 + 2 * rows2
  panel_bytes: 8 * column_bits + 64 * rows // group * (2 + zeros)
  # The block at which each width ends, widest first.
  end8: rows8 // 128
  end6: end8 + rows6 // 128
  end5: end6 + rows5 // 128
  end4: end5 + rows4 // 128
  end3: end4 + rows3 // 128
  end2: rows // 128
  groups: 128 // group  # in a block
rules:
  whole_blocks:
    min(rows8, rows6, rows5, rows4, rows3, rows2) >= 0 and (rows8 | rows6 | rows5 | rows4 | rows3 | rows2) % 128 == 0:
      each width has whole blocks of 128 rows
  widths_add_up:
    rows8 + rows6 + rows5 + rows4 + rows3 + rows2 == rows: the widths must add up to the stored rows
  mxfp4_layout:
    weight_format != 'mxfp4' or (rows4 == rows and group == 64 and zeros == permuted == 0):
      MXFP4 has the layout of 4-bit rows in order, with a group of 64 and no zero points
structs:
  packing:
    ends: [i32(end8), i32(end6), i32(end5), i32(end4), i32(end3), i32(end2)]
    groups: i32(groups)
    zeros: i32(zeros)
  # The IntegerWeights or Mxfp4Weights of reference_weights.cuh.
  reference_weights:
    bytes: weight
    order: order
    rows_of_width: [i32(rows8), i32(rows6), i32(rows5), i32(rows4), i32(rows3), i32(rows2)]
    rows: i32(rows)
    group: i32(group)
    zeros: i32(zeros)
