format: 1
arch: sm_88
capabilities: ["8.8"]
also_runs: sm80
aliases: []
threads_per_sm: 1536
blocks_per_sm: 16
barriers_per_sm: 0
shared_per_sm: 102400
pdl: false
# Dense datasheet peak of one SM, by the width of the inputs. These are sm87's.
flops_per_clock: {bits64: 4, bits32: 1024, bits16: 2048, bits8: 4096}
# The card that stands for this target when no GPU model is named. No datasheet is public, so its size and rates are sm87's.
card:
  name: Generic
  clock_mhz: 1300
  bandwidth_gbs: 204
  device: {sms: 16, max_shared: 101376, resident_clusters: [16]}
