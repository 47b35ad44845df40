"""This package tunes a range of one size, such as m=1..16384."""
