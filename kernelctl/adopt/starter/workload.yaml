# The problems to tune and to bench. Lists multiply out.
- {kernel: ., m: [1024, 4096], n: 4096}
