"""This module tells a model's name on the Hugging Face Hub from a path, and explains the hub's refusals."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kernelctl.errors import InputError, MachineError, reading_input

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


class HubModel(NamedTuple):
    """A `HubModel` is a model on the hub, written as `owner/name` or `owner/name@revision`."""

    name: str
    revision: str | None

    @contextmanager
    def fetching(self, what: str) -> Iterator[Any]:
        """Yield the hub's client, and turn its errors into ones that say what could not be fetched."""
        name = self.name
        try:
            import huggingface_hub
            from huggingface_hub import errors
        except ImportError:
            raise MachineError(
                f"{name} is no file or folder, and a hub name needs huggingface_hub; run: pip install 'kernelctl[hub]'"
            ) from None
        try:
            yield huggingface_hub
        except errors.LocalEntryNotFoundError:
            raise MachineError(
                f"{name}: {what} at {self.revision or 'main'} is not cached, and the hub is offline, unreachable or "
                "refuses access; check the network and HF_HUB_OFFLINE, or pass a path"
            ) from None
        except errors.GatedRepoError:
            raise InputError(
                f"{name}: the model is gated; accept its terms on the hub, and run: hf auth login"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"{name}: no such file, folder or hub model; for a private one, run: hf auth login"
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{name}: the hub has no revision {self.revision!r} of it") from None
        except errors.EntryNotFoundError:
            raise InputError(f"{name}: the hub has no {what} for it") from None
        except Exception as error:  # the HTTP library's errors pass through, and it differs between releases
            raise MachineError(f"{name}: cannot fetch {what}: {' '.join(str(error).split())}") from None


def hub_model(model: str, kind: str = "file or folder") -> HubModel | None:
    """Return the hub's model of this name, or None if it is a path that exists. `kind` says what a path should be.

    What looks like a mistyped path is not sent to the hub: it ends in .json, or it starts with a folder that exists and
    names no revision.
    """
    path, on_hub = Path(model), _HUB_NAME.fullmatch(model)
    with reading_input():
        if path.exists():
            return None
        if not on_hub or path.suffix.lower() == ".json":
            raise InputError(f"{model}: no such {kind}; a model on the hub is named as owner/name")
        if Path(path.parts[0]).is_dir() and not on_hub["revision"]:
            raise InputError(f"{model}: no such {kind}; for the model on the hub, write {model}@main")
    return HubModel(on_hub["name"], on_hub["revision"])
