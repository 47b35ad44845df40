def reference(a, b, alpha):
    return {"c": alpha * (a.astype("f8") @ b.astype("f8").T)}
