"""Importing this module registers the built-in kernels as custom ops, in `torch.ops.kernelctl`."""

from kernelctl.runtime.built_in_call import register_built_in
from kernelctl.spec.manifest.reader import built_in_kernels

for _name in built_in_kernels():
    register_built_in(_name)
