"""The only code that calls the CUDA driver: contexts, buffers, modules, tensor maps, launches and graphs."""
