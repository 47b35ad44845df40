"""This package parses and evaluates the expressions of manifests."""
