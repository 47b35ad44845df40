"""This package reads layers from quantised and 16-bit checkpoints, in the forms that the built-in operators take."""
