"""This package derives a workload from a Hugging Face model's config."""
