import numpy as np


def squares(x, mask):
    assert mask.dtype == bool
    assert x.size < 100 or (0.3 < mask.mean() < 0.7 and x.imag.std() > 0.5), "the inputs are not random"
    return {"y": np.where(mask, x.astype("c16") ** 2, x), "positive": x.real > 0}
