format: 1
arch: sm_103a
capabilities: ["10.3"]
aliases: [b300, gb300]
threads_per_sm: 2048
blocks_per_sm: 32
barriers_per_sm: 64
shared_per_sm: 233472
pdl: true
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 4096, bits16: 8192, bits8: 16384}
# The card that stands for this target when no GPU model is named. Its cluster counts are upper bounds, not readings.
card:
  name: NVIDIA B300 SXM6 AC
  clock_mhz: 2032
  bandwidth_gbs: 8000
  device: {sms: 148, max_shared: 232448, resident_clusters: [148, 74, 49, 37, 29, 24, 21, 18]}
