"""D = A * B^T in block-scaled FP8."""
