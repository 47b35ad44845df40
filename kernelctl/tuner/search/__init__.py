"""This package chooses which configs to try when there is a budget."""
