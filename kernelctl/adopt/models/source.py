"""This module finds a model's config: in a file, in a folder, or on the Hugging Face Hub."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kernelctl.errors import reading_input
from kernelctl.files.hub import HubModel, hub_model
from kernelctl.spec.document import DocValue
from kernelctl.spec.json_text import read_json

# Some quantisers write their settings to a file beside config.json.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


@dataclass(frozen=True)
class ModelSource:
    """A `ModelSource` is a model's config, and the names of the files of quantisation settings beside it."""

    config: DocValue
    quantization_files: list[str]


def find_model(model: str) -> ModelSource:
    """Return the config of a file, a folder, or a hub name such as `owner/name` or `owner/name@revision`."""
    if on_hub := hub_model(model):
        return _download(on_hub)
    with reading_input():
        path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
        return ModelSource(read_json(path), [name for name in QUANTIZATION_FILES if (path.parent / name).is_file()])


def _download(model: HubModel) -> ModelSource:
    """Return a config from the hub, or from the hub's cache when offline. No weights or code are fetched."""
    with model.fetching("config.json") as hub:
        path = Path(hub.hf_hub_download(model.name, "config.json", revision=model.revision))
    config, found = replace(read_json(path), file=f"{model.name}/config.json"), []
    for file in () if "quantization_config" in config.pairs() else QUANTIZATION_FILES:
        with model.fetching(file) as hub, suppress(hub.errors.EntryNotFoundError):
            hub.hf_hub_download(model.name, file, revision=model.revision)
            found.append(file)
    return ModelSource(config, found)
