"""Sources to cubins, with no GPU: NVRTC, resource usage, the disk cache, and a pool of compilers."""
