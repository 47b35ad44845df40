"""The commands' help names all that they accept."""

import re

import pytest
from click.testing import CliRunner
from support import ROOT

from kernelctl.cli import main


def help_of(command):
    return " ".join(CliRunner().invoke(main, [command, "--help"]).output.split())


@pytest.mark.parametrize("command", ["tune", "lookup", "candidates"])
def test_the_help_of_target_lists_every_target(command):
    listed = re.search(r"--target SM One of (.*?);", help_of(command))[1].split(", ")
    assert sorted(listed) == sorted(path.stem for path in ROOT.glob("profiles/targets/*.yaml"))


@pytest.mark.parametrize("kind", ["T4", "KTT's results", "Kernel Tuner", "CSV"])
def test_the_help_of_replay_names_every_format(kind):
    assert kind in help_of("replay")
