"""Targets, workloads and the shipped tables."""
