"""This module compiles and loads the built-in kernels ahead of their first calls."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.kernels.epilogue.specialize import standard_form
from kernelctl.runtime.loading import built_in
from kernelctl.spec.document import DocValue, match
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.manifest.reader import built_in_kernels
from kernelctl.spec.tensor_info import find_choice


def preload(*kernels: str, device: int | None = None, epilogue: str | None = None, **choices: Any) -> None:
    """Run `Kernel.preload` for the named built-in kernels, or for all that have these choices.

    `epilogue` is written as for `kernelctl tune`: it declares each input that is not a matrix of the output's type.
    """
    names = [DocValue(name, "preload").choice(built_in_kernels(), "kernel") for name in kernels]
    names = names or [name for name in built_in_kernels() if _has(built_in(name)._manifest, epilogue, choices)]
    if not names:
        asked = choices if epilogue is None else {"epilogue": epilogue, **choices}
        raise InputError(f"preload: no built-in kernel takes {', '.join(f'{k}={v!r}' for k, v in asked.items())}")
    text = None if epilogue is None else standard_form(DocValue(epilogue, "preload", "epilogue").text())[1]
    for name in names:
        (built_in(name) if text is None else built_in(name, text)).preload(device=device, **choices)


def _has(manifest: Manifest, epilogue: str | None, choices: dict[str, Any]) -> bool:
    keys = [(match(name, manifest.choices), value) for name, value in choices.items()]
    has_choices = all(key and find_choice(value, manifest.problem[key].choices) is not None for key, value in keys)
    return has_choices and (epilogue is None or manifest.text is not None)
