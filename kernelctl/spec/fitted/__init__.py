"""This package defines a fitted selector: the features that it reads, its network, and its file."""
