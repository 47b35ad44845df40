"""Candidates, estimates, the journal, and choosing winners."""
