"""This package builds bundles from tables, and checks that the tables are current. It needs no GPU."""
