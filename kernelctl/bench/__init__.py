"""This package times the chosen config against the default and the peers, and reads the results back."""
