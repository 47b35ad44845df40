"""This module writes times, speed-ups and rates as the text of table cells."""


def microseconds(us: float | None) -> str | None:
    """Return a time in microseconds as the text of a table cell."""
    return None if us is None else f"{us:.2f}" if us < 100 else f"{us:.1f}"


def speed_up(other_us: float | None, us: float | None) -> str | None:
    """Return how many times faster `us` is than `other_us`, as the text of a table cell."""
    return f"{other_us / us:.2f}x" if other_us and us else None


def share(floor_us: float | None, us: float | None) -> str | None:
    """Return the share of a time that its floor is, as the text of a table cell."""
    return f"{floor_us / us:.0%}" if floor_us and us else None


def rate(flops: float | None, nbytes: float | None, us: float | None) -> str | None:
    """Return the throughput in TFLOPS, or in GB/s below 100 flops a byte, where bandwidth limits any target."""
    if us and nbytes and (not flops or flops < 100 * nbytes):
        return f"{nbytes / us / 1e3:.0f} GB/s"
    return f"{flops / us / 1e6:.1f} TFLOPS" if us and flops else None
