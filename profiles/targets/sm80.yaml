format: 1
arch: sm_80
capabilities: ["8.0"]
aliases: [a100, a800, ampere]
threads_per_sm: 2048
blocks_per_sm: 32
barriers_per_sm: 0
shared_per_sm: 167936
pdl: false
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 128, bits32: 1024, bits16: 2048, bits8: 4096}
# The card that stands for this target when no GPU model is named.
card:
  name: NVIDIA A100-SXM4-80GB
  clock_mhz: 1410
  bandwidth_gbs: 2039
  device: {sms: 108, max_shared: 166912, resident_clusters: [108]}
