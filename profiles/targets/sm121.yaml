format: 1
arch: sm_121a
capabilities: ["12.1"]
aliases: [gb10, dgxspark]
threads_per_sm: 1536
blocks_per_sm: 24
barriers_per_sm: 24
shared_per_sm: 102400
pdl: true
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 512, bits16: 1024, bits8: 2048}
# The card that stands for this target when no GPU model is named. Its cluster counts are upper bounds, not readings.
card:
  name: NVIDIA GB10
  clock_mhz: 2418
  bandwidth_gbs: 273
  device: {sms: 48, max_shared: 101376, resident_clusters: [48, 24, 16, 12, 9, 8, 6, 6]}
