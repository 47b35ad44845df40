"""This package has the fused mixture-of-experts layer."""
