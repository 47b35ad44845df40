"""These tests check, as far as a program can, that docstrings start with a full sentence.

`python tests/docs/test_docstrings.py PATH...` lists the faults in any files or folders.
"""

import ast
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COVERED = ["kernelctl", "kernels", "docs/examples", "tests"]
MIN_WORDS = 4
# A sentence that starts with one of these is a caveat or a fragment, and does not say what the thing is or returns.
BAD_OPENERS = {
    *("After", "Also", "And", "As", "At", "Before", "But", "By", "For", "From", "How", "If", "In", "Its", "Like"),
    *("None", "Not", "Of", "On", "Only", "Or", "Per", "Returns", "So", "Their", "To", "True", "Unless", "What"),
    *("When", "Where", "Whether", "Which", "Why", "With", "Without"),
}
# A function's docstring starts with a verb, such as "Return". One that starts with these only names the result.
NOUN_OPENERS = {"A", "All", "An", "Any", "Each", "Every", "Everything", "One", "The", "Those"}


def fault_of(docstring, needs_verb):
    """Return what is wrong with a docstring's first paragraph, or None."""
    summary = " ".join(docstring.split("\n\n")[0].split())
    words = re.split(r"(?<=\.) (?=[A-Z`])", summary)[0].split()
    if not re.match(r"[A-Z`]", summary):
        return "does not start with a capital or a name in backquotes"
    if not summary.endswith((".", ":")):
        return "does not end with a full stop"
    if len(words) < MIN_WORDS - needs_verb:
        return "is too short to be a sentence"
    if words[0].rstrip(",") in BAD_OPENERS or (needs_verb and words[0] in NOUN_OPENERS):
        return "does not first say what the thing is, does or returns"
    return None


def faults_in(path):
    """Yield a line for each faulty docstring in a file or folder. A test's docstring may be any sentence."""
    assert path.exists()
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                needs_verb = isinstance(node, ast.FunctionDef) and not node.name.startswith("test_")
                if fault := fault_of(text, needs_verb):
                    yield f"{file}:{getattr(node, 'lineno', 1)}: {text.splitlines()[0]!r} {fault}"


@pytest.mark.parametrize("path", COVERED)
def test_docstrings_start_with_a_full_sentence(path):
    assert list(faults_in(ROOT / path)) == []


@pytest.mark.parametrize(
    ("text", "is_good"),
    [
        ("Return how many blocks fit on one SM.", True),
        ("Close the file.\n\nor not", True),
        ("Per SM.", False),
        ("Without a budget, only.", False),
        ("Verify. It is not timed at all.", False),
        ("The winner's time over the fastest.", False),
        ("return the number of blocks.", False),
        ("Return the number of blocks", False),
    ],
)
def test_the_check_tells_sentences_from_fragments(text, is_good):
    assert (fault_of(text, needs_verb=True) is None) == is_good


if __name__ == "__main__":
    sys.exit("\n".join(fault for path in sys.argv[1:] for fault in faults_in(Path(path))) or 0)
