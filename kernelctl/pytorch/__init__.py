"""This package makes kernels visible to PyTorch's compiler and autograd, as custom ops."""
