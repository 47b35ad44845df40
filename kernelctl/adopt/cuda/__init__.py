"""This package reads CUDA sources with libclang: their kernels, their tunables and how they are launched."""
