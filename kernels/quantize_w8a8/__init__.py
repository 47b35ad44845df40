"""This package casts a matrix to int8 or FP8, with a scale for each row or one for all."""
