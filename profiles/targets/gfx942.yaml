# Compiled, never run. A compute unit stands for an SM, and its local data share for shared memory.
format: 1
vendor: amd
arch: gfx942
capabilities: []
aliases: [mi300a, mi300x, mi325x]
threads_per_sm: 2048
blocks_per_sm: 32
barriers_per_sm: 0
shared_per_sm: 65536
pdl: false
# Dense datasheet peak of one compute unit, by the width of the inputs.
flops_per_clock: {bits64: 256, bits32: 1024, bits16: 2048, bits8: 4096}
# The card that stands for this target when no GPU model is named.
card:
  name: AMD Instinct MI300X
  clock_mhz: 2100
  bandwidth_gbs: 5300
  device: {sms: 304, max_shared: 65536, resident_clusters: [304]}
