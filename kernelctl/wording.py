"""This module makes the words of a message agree with its numbers."""


def agreeing(count: int, one: str, several: str = "") -> str:
    """Return the form of a word that goes with a count. Unless `several` is given, that form adds an s."""
    return one if count == 1 else several or f"{one}s"


def counted(count: int, one: str, several: str = "") -> str:
    """Return a count and what it counts, such as `1 cubin` or `1,024 cubins`."""
    return f"{count:,} {agreeing(count, one, several)}"


def share(count: int, total: int, noun: str, verb_of_one: str, verb_of_several: str) -> str:
    """Return a part of a total with its verb, such as `1 of 8 elements is` or `2 of 8 elements are`."""
    return f"{count} of {total} {agreeing(total, noun)} {agreeing(count, verb_of_one, verb_of_several)}"
