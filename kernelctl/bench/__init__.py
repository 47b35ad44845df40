"""Tuned against default against peers."""
