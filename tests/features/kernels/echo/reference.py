import ml_dtypes
import numpy as np


def echo(n, shift, seed, alpha, negate):
    half, brain = float(np.float16(alpha)), float(ml_dtypes.bfloat16(alpha))
    plain = [shift, n, -n, 65535, half, brain, negate, seed, n, 2, 1, float(np.float32(alpha)), shift]
    return {"y": np.array([*plain, 7, 1, 2, shift, n, 0.5, half, alpha, 0.25], "f8")}
