"""This package chooses the config that runs a call. `lookup.py` asks the selectors in the other modules in turn."""
