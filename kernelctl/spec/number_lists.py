"""This module tells a list of numbers, such as 64,128, from one number with thousands separators, such as 16,384."""

import re

# A comma with one to three digits before it and three after it. Matches may overlap, as in 1,048,576.
_GROUPS = re.compile(r"(?<!\w)(?<![0-9]\.)([1-9][0-9]{0,2}|[0-9]{3}),(?=([0-9]{3})(?!\w))")
_UNGROUPED = re.compile(r"[0-9]{4}")
ROUND = 64  # nearly every large size of a tensor is a multiple of this


def ambiguous_comma(text: str, has_sizes: bool = True) -> str | None:
    """Return a message if a comma in this list may be a thousands separator, or else None.

    Three digits with a leading zero always may. In a list of sizes, so may a comma whose removal gives a much rounder
    number, unless it is within an even sweep, or the list has a larger number that is written without separators.
    """
    for found in _GROUPS.finditer(text):
        high, low = found.groups()
        is_suspect = has_sizes and _is_rounder_joined(high, low) and not _is_in_a_sweep(text, found)
        if low.startswith("0") or (is_suspect and not _UNGROUPED.search(text)):
            return (
                f"the comma in {high},{low} may be a thousands separator, but commas separate values; "
                f"write {high}{low} for one number, or '{int(high)}, {int(low)}' with a space for two"
            )
    return None


def _is_in_a_sweep(text: str, pair: re.Match[str]) -> bool:
    """Return whether a number beside the pair continues it by the same step, as in 102,103,104."""
    high, low = map(int, pair.groups())
    before = re.findall(r"[0-9]+", text[max(pair.start() - 8, 0) : pair.start()])[-1:]
    after = re.findall(r"[0-9]+", text[pair.end(2) : pair.end(2) + 8])[:1]
    return before == [str(2 * high - low)] or after == [str(2 * low - high)]


def _is_rounder_joined(high: str, low: str) -> bool:
    """Return True for 8,192 and 14,336, and False for 16,128 and 128,384."""
    joined, last = int(high + low), int(low)
    return joined % ROUND == 0 and last.bit_count() > 1 and (joined & -joined) > (last & -last)
