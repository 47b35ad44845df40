"""This package casts bf16 to block-scaled FP8."""
