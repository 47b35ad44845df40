"""This calls the split-K kernel on torch tensors, with the tables in ./tables, and checks every element."""

from pathlib import Path

import torch

import kernelctl

split_k = kernelctl.load(Path(__file__).parent, tables="tables")
m, n, k = 64, 64, 16384
a, b = (torch.randint(-2, 3, (rows, k), device="cuda").float() for rows in (m, n))  # so that the sums are exact
c = split_k(a=a, b=b, alpha=0.5)
wrong = int((c.cpu() != 0.5 * a.cpu() @ b.cpu().T).sum())
chosen = split_k.explain(m=m, n=n, k=k)
print(f"{chosen['config']} ({chosen['source']}): {wrong} wrong elements")
raise SystemExit(wrong != 0)
