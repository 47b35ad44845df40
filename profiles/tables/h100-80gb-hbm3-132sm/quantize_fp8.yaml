format: 1
kernel: quantize_fp8
gpu: h100-80gb-hbm3-132sm
target: sm90
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {block_rows: 1, m: 16, k: 2048}, variant: registers, config: {THREADS: 128, ROWS: 8}, us: 1.336, noise: 0.0078, default_us: 1.793, tried: 17, checked: reference, cubins: [50235ce6cc51a5b7], launch: 7708f1c134009eff, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 16, k: 7168}, variant: registers, config: {THREADS: 64, ROWS: 4}, us: 1.423, noise: 0.0063, default_us: 2.03, tried: 17, checked: reference, cubins: [2b59b7c9658c4659], launch: 67cedcf9d4958e5a, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 128, k: 2048}, variant: registers, config: {THREADS: 128, ROWS: 8}, us: 1.555, noise: 0.0052, default_us: 2.441, tried: 17, checked: reference, cubins: [50235ce6cc51a5b7], launch: a2eeb9225d6c9c1c, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 128, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 2.285, noise: 0.0037, default_us: 3.35, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: c6dc8c591489fefc, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 2048, k: 2048}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 5.81, noise: 0.0058, default_us: 6.217, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: 64c104f47eeadb00, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 2048, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 16.28, noise: 0.0044, default_us: 17.04, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: e448d72e251139fb, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 128, m: 2112, k: 7168}, variant: registers, config: {THREADS: 512, ROWS: 128}, us: 16.92, noise: 0.0042, default_us: 16.92, tried: 3, checked: reference, cubins: [ee57753e2916be15], launch: 3b9a71a6fccda5b2, compiler: nvrtc 13.0.88, method: cold-1}
