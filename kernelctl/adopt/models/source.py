"""This module finds a model's config: in a file, in a folder, or on the Hugging Face Hub."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from kernelctl.errors import InputError, MachineError, reading_input
from kernelctl.spec.document import DocValue
from kernelctl.spec.json_text import read_json

# Some quantisers write their settings to a file beside config.json.
QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class ModelSource:
    """A `ModelSource` is a model's config, and the names of the files of quantisation settings beside it."""

    config: DocValue
    quantization_files: list[str]


def find_model(model: str) -> ModelSource:
    """Return the config of a file, a folder, or a hub name such as `owner/name` or `owner/name@revision`.

    A path that exists comes first. What looks like a mistyped path is not sent to the hub: it ends in .json, or it
    starts with a folder that exists and names no revision.
    """
    path, on_hub = Path(model), _HUB_NAME.fullmatch(model)
    with reading_input():
        if not path.exists():
            if not on_hub or path.suffix.lower() == ".json":
                raise InputError(f"{model}: no such file or folder; a model on the hub is named as owner/name")
            if Path(path.parts[0]).is_dir() and not on_hub["revision"]:
                raise InputError(f"{model}: no such file or folder; for the model on the hub, write {model}@main")
            return _download(on_hub["name"], on_hub["revision"])
        path = path / "config.json" if path.is_dir() else path
        return ModelSource(read_json(path), [name for name in QUANTIZATION_FILES if (path.parent / name).is_file()])


def _download(name: str, revision: str | None) -> ModelSource:
    """Return a config from the hub, or from the hub's cache when offline. No weights or code are fetched."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise MachineError(
            f"{name} is no file or folder, and a hub name needs huggingface_hub; run: pip install 'kernelctl[hub]'"
        ) from None
    try:
        path = Path(hf_hub_download(name, "config.json", revision=revision))
    except errors.LocalEntryNotFoundError:
        raise MachineError(
            f"{name}: the config at {revision or 'main'} is not cached, and the hub is offline, unreachable or "
            "refuses access; check the network and HF_HUB_OFFLINE, or pass the path of a config.json"
        ) from None
    except errors.GatedRepoError:
        raise InputError(f"{name}: the model is gated; accept its terms on the hub, and run: hf auth login") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"{name}: no such file, folder or hub model; for a private one, run: hf auth login") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name}: the hub has no revision {revision!r} of it") from None
    except errors.EntryNotFoundError:
        raise InputError(f"{name}: the hub has no config.json for it") from None
    except Exception as error:  # the HTTP library's errors pass through, and it differs between releases
        raise MachineError(f"{name}: cannot fetch its config: {' '.join(str(error).split())}") from None
    config, found = replace(read_json(path), file=f"{name}/config.json"), []
    for file in () if "quantization_config" in config.pairs() else QUANTIZATION_FILES:
        try:
            hf_hub_download(name, file, revision=revision)
        except errors.EntryNotFoundError:
            continue
        except Exception as error:
            raise MachineError(f"{name}: cannot fetch {file}: {' '.join(str(error).split())}") from None
        found.append(file)
    return ModelSource(config, found)
