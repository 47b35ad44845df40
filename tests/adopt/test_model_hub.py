"""These tests cover hub names in `workload --model`. The hub's client is offline, and reads a cache made here."""

import sys
from pathlib import Path

import huggingface_hub
import pytest
from click.testing import CliRunner
from huggingface_hub import constants, errors
from support import TESTS

from kernelctl.cli import main

LLAMA = TESTS / "models/llama-3-8b.json"
COMMIT = "1" * 40


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    model = tmp_path / "hub/models--owner--llama"
    for name, text in {"refs/main": COMMIT, f"snapshots/{COMMIT}/config.json": LLAMA.read_text()}.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(text)
    return model / "snapshots" / COMMIT


def invoke(model):
    return CliRunner().invoke(main, ["workload", "--model", str(model)], catch_exceptions=False)


@pytest.mark.parametrize("name", ["owner/llama", f"owner/llama@{COMMIT}"])
def test_a_cached_model_reads_offline_like_its_file(name):
    result = invoke(name)
    assert (result.exit_code, result.stdout) == (0, invoke(LLAMA).stdout)


def test_quantisation_settings_beside_the_config_are_listed(snapshot):
    (snapshot / "hf_quant_config.json").write_text("{}")
    assert "the quantisation in hf_quant_config.json" in invoke("owner/llama").stdout


@pytest.mark.parametrize("name", ["owner/other", "owner/llama@v2"])
def test_offline_a_model_that_is_not_cached_is_a_clear_error(name):
    result = invoke(name)
    assert result.exit_code == 3
    assert "not cached, and the hub is offline" in result.stderr


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    result = invoke("owner/llama")
    assert result.exit_code == 3
    assert "pip install 'kernelctl[hub]'" in result.stderr


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (errors.GatedRepoError, 2, "is gated"),
        (errors.RepositoryNotFoundError, 2, "no such file, folder or hub model"),
        (errors.RevisionNotFoundError, 2, "no revision 'v2'"),
        (errors.RemoteEntryNotFoundError, 2, "no config.json"),
        (errors.HfHubHTTPError, 3, "cannot fetch"),
    ],
)
def test_each_refusal_of_the_hub_has_its_message(monkeypatch, error, status, message):
    def refuse(*_, **__):
        raise error.__new__(error)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    result = invoke("owner/llama@v2")
    assert result.exit_code == status
    assert message in result.stderr


def test_a_folder_comes_before_the_hub_and_a_mistyped_path_stays_off_it():
    Path("owner/llama").mkdir(parents=True)
    Path("owner/llama/config.json").write_text('{"model_type": "gpt2"}')
    assert "a gpt2 model" in invoke("owner/llama").stdout
    assert "a llama model" in invoke("owner/llama@main").stdout
    for path in ("owner/lama", "missing/config.json", "./missing/llama", "missing"):
        result = invoke(path)
        assert result.exit_code == 2
        assert "no such file or folder" in result.stderr
