"""This helper makes rows for the journal. As a program, it adds a pair for each number given, and prints the number."""

import sys

from kernelctl.errors import KernelctlError
from kernelctl.measure.results import Timing
from kernelctl.tuner.journal_file import JournalFile, JournalRow


def pair(m):
    """Return two results that were measured together."""
    about = ("final", f"heat {m}", "transpose", "h100", {"m": m, "n": 8}, "tiled")
    return [JournalRow(f"m={m}", f"pad {pad}", *about, {"PAD": pad}, Timing((m + 0.125,) * 3), 10.0) for pad in (0, 1)]


if __name__ == "__main__":
    try:
        with JournalFile() as journal:
            for number in sys.argv[1:]:
                journal.add(pair(int(number)))
                print(number, flush=True)
    except KernelctlError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
