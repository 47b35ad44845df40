def center(x):
    return {"y": x - x.mean(dtype="f8")}
