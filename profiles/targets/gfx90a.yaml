# Compiled, never run. A compute unit stands for an SM, and its local data share for shared memory.
format: 1
vendor: amd
arch: gfx90a
capabilities: []
aliases: [mi210, mi250, mi250x]
threads_per_sm: 2048
blocks_per_sm: 32
barriers_per_sm: 0
shared_per_sm: 65536
pdl: false
# Dense datasheet peak of one compute unit, by the width of the inputs.
flops_per_clock: {bits64: 256, bits32: 256, bits16: 1024, bits8: 1024}
# The card that stands for this target when no GPU model is named.
card:
  name: AMD Instinct MI210
  clock_mhz: 1700
  bandwidth_gbs: 1638
  device: {sms: 104, max_shared: 65536, resident_clusters: [104]}
