"""This module sends a call to its custom op. It imports torch only then, so the runtime can always import it."""

from collections.abc import Mapping
from typing import Any


def call_custom_op(
    name: str, text: str | None, arguments: Mapping[str, Any], stream: Any, workspace: Any, sms: int | None
) -> Any:
    """Call a registered kernel through the dispatcher, and return its output or a tuple of them."""
    from kernelctl.pytorch import custom_op

    return custom_op.call(name, text, arguments, stream, workspace, sms)
