"""This package turns a packed weight into its 16-bit matrix."""
