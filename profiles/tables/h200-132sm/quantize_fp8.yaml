format: 1
kernel: quantize_fp8
gpu: h200-132sm
target: sm90
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {block_rows: 1, m: 16, k: 2048}, variant: registers, config: {THREADS: 128, ROWS: 8}, us: 1.322, noise: 0.0533, default_us: 1.815, tried: 17, checked: reference, cubins: [50235ce6cc51a5b7], launch: 7708f1c134009eff, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 16, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 1.364, noise: 0.0109, default_us: 1.9, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: 74397e9e941348a0, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 128, k: 2048}, variant: registers, config: {THREADS: 128, ROWS: 8}, us: 1.46, noise: 0.0061, default_us: 2.333, tried: 17, checked: reference, cubins: [50235ce6cc51a5b7], launch: a2eeb9225d6c9c1c, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 128, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 2.002, noise: 0.0051, default_us: 3.1, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: c6dc8c591489fefc, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 2048, k: 2048}, variant: registers, config: {THREADS: 1024, ROWS: 128}, us: 4.574, noise: 0.0156, default_us: 4.91, tried: 17, checked: reference, cubins: [d2f27257ce2305af], launch: c7281ca09b768752, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 2048, k: 7168}, variant: registers, config: {THREADS: 128, ROWS: 16}, us: 12.37, noise: 0.0043, default_us: 13.29, tried: 17, checked: reference, cubins: [5b43892d16a4922c], launch: 875c3fc9dd113f77, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 128, m: 2112, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 128}, us: 12.98, noise: 0.0046, default_us: 13.17, tried: 3, checked: reference, cubins: [f9f721e681ba2e9d], launch: cb4fb1b02ecb7d37, compiler: nvrtc 13.0.88, method: cold-1}
