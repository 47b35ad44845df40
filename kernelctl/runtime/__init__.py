"""This package is what applications import: it loads kernels, chooses their configs and calls them."""
