"""These tests run the manual's examples of `define`, `tune` and `save`."""

import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import ROOT

from kernelctl.cli import main


@pytest.mark.parametrize("page", ["README.md", "docs/define.md"])
def test_the_examples_work(device, page, capsys):
    shutil.copytree(ROOT / "docs/examples", "docs/examples")
    program = "".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))
    if device == "cpu":
        for old, new in {'"cuda"': '"cpu"', "128, 256, 512, 1024": "128, 256", "512": "32", "4096": "64"}.items():
            program = program.replace(old, new)
    exec(program, variables := {})

    torch, x, w = (variables[name] for name in ("torch", "x", "w"))
    wanted = torch.nn.functional.rms_norm(x.float(), w.shape, w.float(), 1e-6)
    torch.testing.assert_close(variables["y"].float(), wanted, rtol=1e-2, atol=1e-5)
    printed = capsys.readouterr()
    assert "winner" in printed.out
    # Only a failure prints this command. A test may have had to wait for "another kernelctl run", though.
    assert not re.search("(?<!another )kernelctl run", printed.err)
    assert list(Path("profiles/tables").glob("*/norm.yaml"))
    assert CliRunner().invoke(main, ["build", "kernels/norm", "--check"]).exit_code == 0
