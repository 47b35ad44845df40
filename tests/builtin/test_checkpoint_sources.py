"""These tests cover where a checkpoint comes from. The hub's client is replaced by one that copies from a folder."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from support.checkpoints import matrix_of, save

from kernelctl import InputError, MachineError, ops

COMMIT = "1" * 40
LAYERS = {name: {"weight": np.full((2, 8), value, "f2")} for value, name in enumerate("ab")}


@pytest.fixture
def fetched(monkeypatch):
    """Return the list of the files that are fetched from the folder `remote`, with their revisions."""
    found = []

    def download(_, file, revision):
        found.append((file, revision))
        Path(COMMIT, file).parent.mkdir(exist_ok=True)
        shutil.copy(Path("remote", file), Path(COMMIT, file))

    def snapshot(name, revision, allow_patterns, ignore_patterns=""):
        for file in sorted(str(path.relative_to("remote")) for path in Path("remote").rglob("*.*")):
            if any(fnmatch(file, each) for each in np.atleast_1d(allow_patterns)) and not fnmatch(
                file, ignore_patterns
            ):
                download(name, file, revision)
        return COMMIT

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return found


def test_only_the_shard_that_is_read_is_fetched_and_at_the_same_commit(fetched):
    for name, tensors in LAYERS.items():
        save({name: tensors}, folder="remote", file=f"{name}.safetensors")
    index = {"weight_map": {f"{name}.weight": f"{name}.safetensors" for name in LAYERS}}
    Path("remote/model.safetensors.index.json").write_text(json.dumps(index))
    assert matrix_of(ops.Checkpoint("owner/model@v2").read("b")).tolist() == [[1] * 8] * 2
    assert fetched == [("config.json", "v2"), ("model.safetensors.index.json", "v2"), ("b.safetensors", COMMIT)]


def test_without_an_index_only_the_top_folders_tensors_are_fetched(fetched):
    save(LAYERS, folder="remote", file="gptq_model-4bit.safetensors"), save(LAYERS, folder="remote/original")
    Path("remote/pytorch_model.bin").touch()
    assert ops.Checkpoint("owner/model").names == ["a.weight", "b.weight"]
    assert fetched == [("config.json", None), ("gptq_model-4bit.safetensors", COMMIT)]


@pytest.mark.parametrize("other", ["consolidated", "model.fp16", "adapter_model", "model-00001-of-00002"])
def test_other_forms_of_the_weights_beside_the_one_file_are_passed_over(other):
    save({"a": LAYERS["b"], "c": LAYERS["b"]}, folder="own", file=f"{other}.safetensors")
    checkpoint = ops.Checkpoint(save(LAYERS, folder="own", file="model.safetensors"))
    assert (checkpoint.names, matrix_of(checkpoint.read("a")).max()) == (["a.weight", "b.weight"], 0)


def test_an_index_beside_the_one_file_is_an_error_unless_its_shards_are_gone():
    save({"a": LAYERS["b"]}, folder="own", file="old.safetensors"), save(LAYERS, folder="own", file="model.safetensors")
    Path("own/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a.weight": "old.safetensors"}}))
    with pytest.raises(InputError, match=r"has both model\.safetensors and the shards"):
        ops.Checkpoint("own")
    Path("own/old.safetensors").unlink()
    assert ops.Checkpoint("own").names == ["a.weight", "b.weight"]


def test_a_file_in_place_of_the_folder_and_a_pointer_in_place_of_the_file_are_named():
    file = save(LAYERS, folder="own", file="model.safetensors") / "model.safetensors"
    with pytest.raises(InputError, match="name its folder"):
        ops.Checkpoint(file)
    file.write_text("version https://git-lfs.github.com/spec/v1\nsize 1000\n")
    with pytest.raises(InputError, match="git lfs pull"):
        ops.Checkpoint("own")


def test_offline_the_real_client_reads_its_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    save(LAYERS, folder=f"hub/models--owner--model/snapshots/{COMMIT}")
    assert ops.Checkpoint(f"owner/model@{COMMIT}").read(["a", "b"]).shape == (4, 8)
    with pytest.raises(MachineError, match="owner/other: the checkpoint at main is not cached"):
        ops.Checkpoint("owner/other")


def test_paths_never_go_to_the_hub(fetched):
    save(LAYERS, folder="models/one")
    Path("models/one/._model.safetensors").write_text("what macOS adds to an archive")
    assert ops.Checkpoint("models/one").names == ["a.weight", "b.weight"]
    for source in ("models/two", Path("owner/model")):
        with pytest.raises(InputError, match="no such folder"):
            ops.Checkpoint(source)
    with pytest.raises(InputError, match="name its folder"):
        ops.Checkpoint("models/one/model.safetensors")
    assert fetched == []


def test_a_file_that_is_cut_short_is_refused():
    file = save(LAYERS) / "model.safetensors"
    checkpoint = ops.Checkpoint("checkpoint")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match="has become shorter"):
        checkpoint.read("b")
    with pytest.raises(InputError, match="cannot be read as safetensors"):
        ops.Checkpoint("checkpoint")
