format: 1
arch: sm_120a
capabilities: ["12.0"]
aliases: [rtx5090, rtxpro6000]
threads_per_sm: 1536
blocks_per_sm: 24
barriers_per_sm: 24
shared_per_sm: 102400
pdl: true
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 512, bits16: 1024, bits8: 2048}
# The card that stands for this target when no GPU model is named. Its cluster counts are upper bounds, not readings.
card:
  name: NVIDIA GeForce RTX 5090
  clock_mhz: 2407
  bandwidth_gbs: 1792
  device: {sms: 170, max_shared: 101376, resident_clusters: [170, 85, 56, 42, 34, 28, 24, 21]}
