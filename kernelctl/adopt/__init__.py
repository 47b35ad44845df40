"""This package turns a user's kernel or model into something that can be tuned."""
