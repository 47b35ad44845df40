"""These fake kernels have the faults that only verification at other sizes can find."""

from fake_kernels import kernel, matrix


@kernel("whole_tiles", "Q Q i i")
def whole_tiles(launch, y, x, m, n):
    """Transpose only the rows that the grid covers, as the real kernel does."""
    rows = min(m, launch.grid[1] * launch.block[0])
    matrix(y, n, m, m)[:, :rows] = matrix(x, m, n, n)[:rows].T
