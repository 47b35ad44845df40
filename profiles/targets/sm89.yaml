format: 1
arch: sm_89
capabilities: ["8.9"]
aliases: [l4, l40, l40s, rtx4090, ada]
threads_per_sm: 1536
blocks_per_sm: 24
barriers_per_sm: 0
shared_per_sm: 102400
pdl: false
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 512, bits16: 1024, bits8: 2048}
# The card that stands for this target when no GPU model is named.
card:
  name: NVIDIA L40S
  clock_mhz: 2520
  bandwidth_gbs: 864
  device: {sms: 142, max_shared: 101376, resident_clusters: [142]}
