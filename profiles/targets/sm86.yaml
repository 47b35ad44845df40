format: 1
arch: sm_86
capabilities: ["8.6"]
also_runs: sm80
aliases: [a10, a10g, a40, rtx3090, rtxa6000]
threads_per_sm: 1536
blocks_per_sm: 16
barriers_per_sm: 0
shared_per_sm: 102400
pdl: false
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 512, bits16: 1024, bits8: 2048}
# The card that stands for this target when no GPU model is named.
card:
  name: NVIDIA A10
  clock_mhz: 1695
  bandwidth_gbs: 600
  device: {sms: 72, max_shared: 101376, resident_clusters: [72]}
