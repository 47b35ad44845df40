"""A damaged cubin gives a result or a clear error, within caps on memory and time."""

from support.compiler import image, project
from support.fuzzing import fuzz, mutate_bytes

from kernelctl.compiler.cubin import Cubin, read_resources

SOURCE = "__global__ void __launch_bounds__(64) __cluster_dims__(2) k(float* x) { *x = 1; }"


def test_fuzz_cubins():
    def read(data):
        cubin = Cubin(data, read_resources(data, "_Z1kPf", ""))
        return cubin.kernel_count, cubin.undefined_symbols

    samples = [image(project(source=SOURCE, flags=flags)) for flags in [(), ("-rdc=true",)]]
    outcomes = fuzz(read, samples, mutate_bytes, cases=1000)
    assert outcomes["read"] > 100 < outcomes["refused"]
