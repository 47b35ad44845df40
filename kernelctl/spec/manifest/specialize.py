"""This module specialises kernels that take text, such as an epilogue. Each text gives a kernel of its own."""

import copy
from functools import lru_cache

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.manifest.model import Candidate, Manifest
from kernelctl.spec.manifest.reader import read_manifest


def specialized(manifest: Manifest, values: DocValue) -> tuple[Manifest, DocValue]:
    """Return the manifest for a problem's text, if it has any, and the rest of the problem."""
    key = manifest.text and match(manifest.text.key, values.pairs())
    if not key:
        return manifest, values
    rest = values.holding({name: value for name, value in values.value.items() if name != key})
    text = values.child(key, values.value[key])
    spelled = text.text()
    try:
        return for_text(manifest, spelled), rest
    except InputError as error:
        raise text.error(str(error)) from None


def config_for(special: Manifest, config: Candidate) -> Candidate | None:
    """Return the plain kernel's config as a specialised kernel has it, or None if that lacks its variant or a value."""
    if not (variant := special.variants.get(config.variant.name)):
        return None
    values = {name: config.config.get(name, value) for name, value in variant.default.items()}
    return Candidate(variant, values) if all(values[name] in p.values for name, p in variant.params.items()) else None


@lru_cache(maxsize=1024)
def for_text(manifest: Manifest, text: str) -> Manifest:
    """Return the manifest that a kernel's `specialize` hook makes for this text.

    In what the hook returns, `name` is a short word for the text, and `key` is its canonical spelling.
    """
    if manifest.text is None:
        raise InputError(f"{manifest.name} takes no text")
    plain = {key: value for key, value in copy.deepcopy(manifest.document).items() if key != "specialize"}
    if not manifest.text.hook.file.is_file():  # as in a bundle
        raise InputError(f"the sources of {manifest.name} are not here, so ask for its specialisation by name")
    document = dict(call_hook(manifest.text.hook, constants({"text": text, "manifest": plain})))
    word, key = document["name"], document.pop("key")
    if key != text:
        return for_text(manifest, key)  # so that all spellings get the same object
    document["name"] = f"{manifest.name}_{word}"
    document["problem"] = {manifest.text.key: [word], **document["problem"]}
    document["specializes"] = {"kernel": manifest.name, "text": key}
    return read_manifest(DocValue(document, f"{manifest.text.hook.file}"), manifest.folder)
