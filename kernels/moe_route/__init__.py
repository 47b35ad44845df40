"""This package chooses each token's experts from a router's logits."""
