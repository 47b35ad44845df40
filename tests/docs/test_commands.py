"""These tests run the manual's commands that need no GPU, in order, and parse the options of the others."""

import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner
from support import H100, ROOT
from support.docs import PAGES

from kernelctl.cli import main


def commands(page, kind):
    """Yield the arguments of each `kernelctl` command in the page's blocks of one kind."""
    text = "".join(re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
    for line in re.findall(r"^(?:\$ )?kernelctl (.*)", text.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)
        yield words[: words.index(">")] if ">" in words else words


def needs_gpu(args):
    """Return whether a command needs a GPU. Parsing it fails on an option that it does not have."""
    options = main.commands[args[0]].make_context(args[0], args[1:], click.Context(main)).params
    return args[0] == "bench" or options.get("no_launch") is False or options.get("timing") == "gpu"


# The tutorial has a test of its own, which also runs the commands that need a GPU.
WITH_COMMANDS = [page for page in PAGES if page.name != "tutorial.md" and any(commands(page, "(?:sh|console)"))]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_work(page):
    """A `console` block needs a GPU, or the reader's own files."""
    for folder in ("docs/examples", "docs/results", "tests/kernels", "tests/models"):
        shutil.copytree(ROOT / folder, folder)
    # What `tune` would have left, kept small.
    shipped = ROOT / "profiles/tables" / H100.name / "gemm.yaml"
    table = Path("tables", shipped.parent.name, shipped.name)
    table.parent.mkdir(parents=True)
    table.write_text(re.sub(r"^- (?!.*m: 16, n: 4096, k: 4096).*\n", "", shipped.read_text(), flags=re.MULTILINE))

    for args in commands(page, "console"):
        needs_gpu(args)
    for args in commands(page, "sh"):
        if not needs_gpu(args):
            result = CliRunner().invoke(main, args, catch_exceptions=False)
            assert result.exit_code == 0, (args, result.output)
