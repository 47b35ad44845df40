def weights(shape, rng):
    return rng.uniform(0.5, 2, shape)


def row_sums(x, weights, bias, alpha):
    return {"sums": alpha * (x.astype("f8") @ weights) + (0 if bias is None else bias)}
