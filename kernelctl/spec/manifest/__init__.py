"""This package reads kernel.yaml into a `Manifest`."""
