"""What applications import: lookup, launch plans and bundles."""
