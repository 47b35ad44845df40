"""This package verifies configs at the sizes that they will serve but were not tuned at, and records what fails."""
