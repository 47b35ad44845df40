"""Bundles and the C++ header."""
