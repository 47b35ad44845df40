"""This package renders benchmark results and the journal, for people and for other tools."""
