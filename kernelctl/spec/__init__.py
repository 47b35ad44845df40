"""Manifests, expressions, workloads, targets and tables: text in, frozen values out. No CUDA."""
