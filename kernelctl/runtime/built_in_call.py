"""This module runs the built-in kernels for `kernelctl.ops`, directly or through their torch custom ops."""

from functools import cache
from typing import Any

from kernelctl.files import KERNELS
from kernelctl.pytorch.dispatch import call_custom_op
from kernelctl.pytorch.routing import Target, constant_when_traced, needs_custom_op
from kernelctl.runtime.loading import built_in
from kernelctl.spec.manifest.reader import load_manifest


def call_built_in(
    name: str, text: str | None, arguments: dict[str, Any], stream: Any, workspace: Any, sms: int | None
) -> Any:
    """Call a built-in kernel, specialised by `text` if there is any, and return its output or a tuple of them."""
    if needs_custom_op(arguments):
        return call_custom_op(register_built_in(name), text, arguments, stream, workspace, sms)
    return (built_in(name) if text is None else built_in(name, text))._run(arguments, stream, workspace, sms)


@constant_when_traced
def register_built_in(name: str) -> str:
    """Register a built-in kernel's custom op, and return the op's name. One op serves all texts."""
    return _register(name)


@cache
def _register(name: str) -> str:
    from kernelctl.pytorch import custom_op

    def target(text: str | None) -> Target:
        kernel = built_in(name) if text is None else built_in(name, text)
        return kernel._manifest, kernel._run

    return custom_op.register(load_manifest(KERNELS / name), target, name)
