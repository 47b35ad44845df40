format: 1
arch: sm_87
capabilities: ["8.7"]
also_runs: sm80
aliases: [orin]
threads_per_sm: 1536
blocks_per_sm: 16
barriers_per_sm: 0
shared_per_sm: 167936
pdl: false
# Dense datasheet peak of one SM, by the width of the inputs.
flops_per_clock: {bits64: 4, bits32: 1024, bits16: 2048, bits8: 4096}
# The card that stands for this target when no GPU model is named.
card:
  name: Orin
  clock_mhz: 1300
  bandwidth_gbs: 204
  device: {sms: 16, max_shared: 166912, resident_clusters: [16]}
