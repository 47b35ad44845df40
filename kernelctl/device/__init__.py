"""This package makes every call to the CUDA driver: contexts, buffers, modules, tensor maps, launches and graphs."""
