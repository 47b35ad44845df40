format: 1
kernel: quantize_fp8
gpu: h100-80gb-hbm3-132sm
target: sm90
device: {sms: 132, max_shared: 232448, resident_clusters: [132, 66, 39, 30, 22, 17, 15, 15]}
entries:
- {problem: {block_rows: 1, m: 16, k: 2048}, variant: registers, config: {THREADS: 128, ROWS: 8}, us: 1.338, noise: 0.0089, default_us: 1.788, tried: 17, checked: reference, cubins: [50235ce6cc51a5b7], launch: 7708f1c134009eff, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 16, k: 7168}, variant: registers, config: {THREADS: 64, ROWS: 4}, us: 1.42, noise: 0.0063, default_us: 2.025, tried: 17, checked: reference, cubins: [2b59b7c9658c4659], launch: 67cedcf9d4958e5a, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 128, k: 2048}, variant: registers, config: {THREADS: 128, ROWS: 8}, us: 1.552, noise: 0.0062, default_us: 2.387, tried: 17, checked: reference, cubins: [50235ce6cc51a5b7], launch: a2eeb9225d6c9c1c, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 128, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 2.232, noise: 0.0073, default_us: 3.284, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: c6dc8c591489fefc, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 2048, k: 2048}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 5.627, noise: 0.009, default_us: 5.991, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: 64c104f47eeadb00, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 1, m: 2048, k: 7168}, variant: registers, config: {THREADS: 256, ROWS: 16}, us: 15.89, noise: 0.0045, default_us: 16.54, tried: 17, checked: reference, cubins: [df4fd6e235cfd954], launch: e448d72e251139fb, compiler: nvrtc 13.0.88, method: cold-1}
- {problem: {block_rows: 128, m: 2112, k: 7168}, variant: registers, config: {THREADS: 512, ROWS: 128}, us: 16.48, noise: 0.0068, default_us: 16.48, tried: 3, checked: reference, cubins: [ee57753e2916be15], launch: 3b9a71a6fccda5b2, compiler: nvrtc 13.0.88, method: cold-1}
