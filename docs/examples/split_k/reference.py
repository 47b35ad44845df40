"""This is what every config of the split-K kernel is checked against."""


def reference(a, b, alpha):
    return {"c": alpha * (a.astype("f8") @ b.astype("f8").T)}
