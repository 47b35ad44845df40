"""Casts from bf16 to block-scaled FP8."""
