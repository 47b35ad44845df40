"""This helper feeds a reader damaged copies of good samples, under a cap on memory and CPU time.

    fuzz(read, samples, mutate_text, cases=200)

The only outcomes allowed are a result or one of kernelctl's own errors. A run is the same every time. For a longer
one, or other inputs:

    TESTS_FUZZ_SCALE=100 TESTS_FUZZ_SEED=7 python -m pytest -k fuzz
"""

import copy
import os
import random
import re
import resource
import signal
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from kernelctl.errors import KernelctlError

MEMORY_BYTES = 512 << 20  # beyond what the process already has
CPU_SECONDS = 5  # for one input

NUMBERS = [0, 1, -1, 2, 3, 255, 65537, 2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 10**30, 10**400]
NUMBERS += [0.5, -0.0, 1e-320, 1e308, float("inf"), float("nan")]
TEXTS = ["", " ", "x", "é", "²", "\0", "\n", "a b", "../x", "/", "~nobody-here", "1..0", "1..99999999999", "1/0"]
TEXTS += ["9**9**9", "1<<9999999999", "(" * 500, "-" * 2000 + "1", "1+" * 2000 + "1", "9" * 5000, "x" * 5000]
VALUES = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], [{}], {"": None}, {"x": []}]
SYNTAX = [*"()[]{},:;.'\"#&*!|>%@=-+\\\t", "\r\n", "- ", "? ", "<<: ", "---\n", "\ufeff", "**", "//", " if ", " in "]
SYNTAX += [f"!!{tag} " for tag in ("binary", "set", "omap", "pairs", "timestamp", "int", "float", "bool", "map", "seq")]

_TOKEN = re.compile(rb"\w+|\s+|.", re.DOTALL)


class OutOfTime(BaseException):
    """The reader used up its CPU time. It is no Exception, so that the reader cannot catch it."""


def mutate_text(data, rng):
    """Return the bytes of a text with a few words, numbers or marks replaced, dropped, repeated or added."""
    tokens = _TOKEN.findall(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        tokens = tokens or [b""]
        at, kind = rng.randrange(len(tokens)), rng.randrange(8)
        words = [index for index, token in enumerate(tokens) if token[:1].isalnum()] or [at]
        if kind < 2:
            tokens[rng.choice(words)] = tokens[rng.choice(words)]
        elif kind < 4:
            tokens[rng.choice(words)] = str(rng.choice(NUMBERS + TEXTS)).encode()
        elif kind == 4:
            tokens.insert(at, rng.choice(SYNTAX).encode())
        elif kind == 5:
            del tokens[at : at + rng.choice([1, 2, 8, len(tokens)])]
        elif kind == 6:
            tokens[at:at] = tokens[at : at + rng.randint(1, 8)] * rng.choice([1, 2, 300])
        else:
            tokens[at] = rng.randbytes(1)
    return b"".join(tokens)


def mutate_bytes(data, rng):
    """Return binary data with a few fields overwritten, or cut short. Half of the changes are near an end."""
    result = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        near = rng.randrange(min(len(data), rng.choice([64, 2048])))
        at = rng.choice([near, len(data) - 1 - near, *rng.choices(range(len(data)), k=2)])
        size = rng.choice([1, 2, 4, 8])
        at -= at % size
        result[at : at + size] = rng.choice([bytes(size), b"\xff" * size, b"\x7f" * size, rng.randbytes(size)])
    return bytes(result[: rng.randrange(len(result))] if rng.random() < 0.1 else result)


def mutate_document(document, rng):
    """Return a copy of nested dicts and lists, with a few values replaced, dropped, renamed or moved."""
    root = [copy.deepcopy(document)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        # Choosing the depth first keeps a long list of rows from taking nearly all the changes.
        depth = rng.choice(places)[2] if rng.random() < 0.5 else rng.randint(0, max(place[2] for place in places))
        parent, key, _ = rng.choice([place for place in places if place[2] == depth])
        other, other_key, _ = rng.choice(places)
        kind = rng.randrange(8)
        if kind == 0 and parent is not root:
            del parent[key]
        elif kind == 1 and isinstance(parent, dict):
            parent[str(rng.choice([other_key, *TEXTS]))] = parent.pop(key)
        elif kind == 2:
            parent[key] = copy.deepcopy(other[other_key])
        elif kind < 6 and isinstance(parent[key], str):
            parent[key] = mutate_text(parent[key].encode(), rng).decode(errors="replace")
        elif kind < 6 and isinstance(parent[key], int | float):
            parent[key] = rng.choice(NUMBERS)
        else:
            parent[key] = copy.deepcopy(rng.choice(VALUES))
    return root[0]


def _places(node, depth=0):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key, depth
        yield from _places(node[key], depth + 1)


@contextmanager
def capped():
    """Raise MemoryError or OutOfTime in a block that passes the caps."""

    def stop(*_):
        raise OutOfTime

    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    handler = signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def fuzz(read, samples, mutate, cases):
    """Call `read` on each sample, which must succeed, and then on `cases` mutated ones. Count the outcomes.

    The failure lists one input for each place that crashed, and saves it in the working directory.
    """
    seed, outcomes, crashes = os.environ.get("TESTS_FUZZ_SEED", "0"), Counter(), {}
    for sample in samples:
        read(sample)
    for case in range(round(cases * float(os.environ.get("TESTS_FUZZ_SCALE", "1")))):
        rng = random.Random(f"{seed} {case}")
        mutated = mutate(rng.choice(samples), rng)
        try:
            with capped():
                read(mutated)
            outcomes["read"] += 1
        except KernelctlError:
            outcomes["refused"] += 1
        except (Exception, OutOfTime) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if re.search(r"/(kernelctl|kernels)/", frame.filename)] or frames
            place = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}"
            if place not in crashes:
                saved = Path(f"crash-{case}").absolute()
                saved.write_bytes(mutated if isinstance(mutated, bytes) else repr(mutated).encode())
                crashes[place] = f"{place}: {str(error)[:200]} (input: {saved})"
    assert not crashes, "\n".join(crashes.values())
    assert outcomes["refused"], "no mutated input was refused, so the reader may not be reading them"
    return outcomes
