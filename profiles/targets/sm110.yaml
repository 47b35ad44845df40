format: 1
arch: sm_110a
capabilities: ["11.0"]
aliases: [thor]
threads_per_sm: 1536
blocks_per_sm: 24
barriers_per_sm: 24
shared_per_sm: 233472
pdl: true
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 4096, bits16: 8192, bits8: 16384}
# The card that stands for this target when no GPU model is named. Its cluster counts are upper bounds, not readings.
card:
  name: NVIDIA Thor
  clock_mhz: 1575
  bandwidth_gbs: 273
  device: {sms: 20, max_shared: 232448, resident_clusters: [20, 10, 6, 5, 4, 3, 2, 2]}
