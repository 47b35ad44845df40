"""This package chooses which config runs a call."""
