"""This program calls a kernel once for each M given, and prints each M when the call has returned."""

import sys

import numpy as np

import kernelctl
from support import TRANSPOSE, to_device

if __name__ == "__main__":
    transpose = kernelctl.load(TRANSPOSE)
    for m in sys.argv[1:]:
        transpose(x=to_device(np.zeros((int(m), 2))))
        print(m, flush=True)
