"""This package finds, reads and writes tables."""
