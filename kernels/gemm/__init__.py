"""D = A * B^T in bf16 and fp16."""
