format: 1
arch: sm_90a
capabilities: ["9.0"]
aliases: [h100, h200, h800, h20, gh200, hopper]
threads_per_sm: 2048
blocks_per_sm: 32
barriers_per_sm: 64
shared_per_sm: 233472
pdl: true
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 256, bits32: 2048, bits16: 4096, bits8: 8192}
# The card that stands for this target when no GPU model is named.
card:
  name: NVIDIA H100 80GB HBM3
  clock_mhz: 1980
  bandwidth_gbs: 3352
  device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
