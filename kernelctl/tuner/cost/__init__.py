"""This package ranks configs without running them."""
