format: 1
arch: sm_75
capabilities: ["7.5"]
aliases: [t4, rtx2080ti, turing]
threads_per_sm: 1024
blocks_per_sm: 16
barriers_per_sm: 0
shared_per_sm: 65536
pdl: false
# Dense datasheet peak of one SM, by the width of the inputs. It has no TF32.
flops_per_clock: {bits64: 4, bits32: 128, bits16: 1024, bits8: 2048}
# The card that stands for this target when no GPU model is named.
card:
  name: Tesla T4
  clock_mhz: 1590
  bandwidth_gbs: 320
  device: {sms: 40, max_shared: 65536, resident_clusters: [40]}
