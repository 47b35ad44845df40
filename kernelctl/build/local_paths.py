"""This module takes the building machine's paths out of a manifest, since a bundle is shipped to other people."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.manifest.reader import read_manifest

_LEAVES_THE_FOLDER = re.compile(r"^\s*[/~]|\.\.")
_MAY_HOLD_A_PATH = re.compile(r"[/~]|\.\.")


def without_local_paths(manifest: Manifest) -> Manifest:
    """Return the manifest as a bundle stores it, with a numbered placeholder for each path outside the kernel's folder.

    Nothing is compiled from a bundle, so these paths only tell its cubins apart, and the placeholders do that too.
    Generated headers are left out.
    """
    document = copy.deepcopy({key: value for key, value in manifest.document.items() if not match(key, ["headers"])})
    numbers: dict[str, int] = {}

    def placeholder(text: str) -> str:
        return f"outside/{numbers.setdefault(text, len(numbers) + 1)}"

    def path(text: str) -> str:
        return placeholder(text) if _LEAVES_THE_FOLDER.search(text) else text

    def hook(text: str) -> str:
        file, is_hook, function = text.rpartition(".py:")
        return f"{path(file)}.py:{function}" if is_hook else text

    def flag(text: str) -> str:
        return f"-I{placeholder(text)}" if _MAY_HOLD_A_PATH.search(text) else text

    def define(text: str) -> str:
        return placeholder(text) if _MAY_HOLD_A_PATH.search(text) else text

    rewrites: dict[str, Callable[[str], str]] = {"data": path}
    rewrites |= dict.fromkeys(["inputs", "reference", "peer_reference", "peers.*", "tensors.*.fill"], hook)
    rewrites["specialize.hook"] = hook
    for variant in ("variants.*", "reference", "peer_reference"):
        rewrites |= dict.fromkeys([f"{variant}.{key}" for key in ("source", "launches.source", "include")], path)
        rewrites |= {f"{variant}.flags": flag, f"{variant}.defines.*": define}
    # All are found before any is changed, since YAML anchors let several variants share one value.
    found = [(*place, rewrite) for keys, rewrite in rewrites.items() for place in _texts(document, keys.split("."))]
    for holder, key, text, rewrite in found:
        holder[key] = rewrite(text)
    return read_manifest(DocValue(document, manifest.name), None)


def _texts(value: Any, keys: list[str]) -> Iterator[tuple[Any, Any, str]]:
    """Yield each string that the keys lead to, after its holder and its key there. `*` is any key."""
    if isinstance(value, list):
        children = [(index, keys) for index in range(len(value))]
    elif isinstance(value, dict) and keys:
        children = [(key, keys[1:]) for key in value if keys[0] in ("*", str(key).strip().casefold())]
    else:
        return
    for key, rest in children:
        if isinstance(value[key], str) and not rest:
            yield value, key, value[key]
        else:
            yield from _texts(value[key], rest)
