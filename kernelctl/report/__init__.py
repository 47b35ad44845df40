"""Results and the journal, for people and for other tools."""
