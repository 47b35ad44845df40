"""Every numeric option of every command refuses NaN, infinity and values out of range."""

import click
import pytest
from click.testing import CliRunner
from support import TESTS, TRANSPOSE

from kernelctl.cli import main

NEVER_VALID = ["nan", "NaN", "inf", "-inf", "1e999", "-1", "9" * 30, "9" * 5000, "", "1,000", "0x"]
TUNE = ["tune", str(TRANSPOSE), "-p", "n=8", "--timing", "model", "--target", "sm90"]
WORKLOAD = ["workload", "--model", str(TESTS / "models/llama-3-8b.json")]
NUMERIC_OPTIONS = [
    pytest.param(name, option.opts[-1], id=f"{name} {option.opts[-1]}")
    for name, command in main.commands.items()
    for option in command.params
    if isinstance(option.type, click.types.IntParamType | click.types.FloatParamType)
]


def test_the_walk_finds_whole_and_fractional_options():
    assert {"replay --runs", "report --threshold", "tune --deadline"} <= {each.id for each in NUMERIC_OPTIONS}


@pytest.mark.parametrize(("command", "option"), NUMERIC_OPTIONS)
def test_a_numeric_option_refuses_what_is_no_number_in_its_range(command, option):
    for value in NEVER_VALID:
        finished = CliRunner().invoke(main, [command, f"{option}={value}"])
        assert finished.exit_code == 2 and f"'{option}'" in finished.output, value[:40]
        assert "Invalid value" in finished.output, value[:40]


@pytest.mark.parametrize(
    "words",
    [
        [*TUNE, "--problem=m={}"],
        [*TUNE, "--problem=m=1..{}"],
        [*TUNE, "-pm=8", "--budget={}"],
        [*TUNE, "-pm=8", "--budget={}s"],
        [*TUNE[:4], "-pm=8", "--devices={}"],
        *([*WORKLOAD, f"--{name}={{}}"] for name in ("tokens", "batch", "context")),
    ],
    ids=lambda words: words[-1],
)
def test_so_does_an_option_that_holds_numbers_in_text(words):
    for value in NEVER_VALID:
        finished = CliRunner().invoke(main, [*words[:-1], words[-1].format(value)])
        assert finished.exit_code == 2, value[:40]


def test_so_does_the_environment():
    for value in filter(None, NEVER_VALID):
        finished = CliRunner(env={"KERNELCTL_COMPILE_DEADLINE": value}).invoke(main, [*TUNE, "-pm=8"])
        assert finished.exit_code == 2 and "KERNELCTL_COMPILE_DEADLINE" in finished.output, value[:40]
