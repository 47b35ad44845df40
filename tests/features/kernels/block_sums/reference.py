def total(x):
    return {"sums": x.sum(dtype="f8")}
