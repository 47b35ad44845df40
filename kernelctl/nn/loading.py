"""This module loads a quantised checkpoint into a transformers model that runs on kernelctl."""

from pathlib import Path
from typing import Any

import torch

from kernelctl.errors import InputError, MachineError
from kernelctl.nn.eligibility import DEVICE_TYPE, DTYPES, CannotSwap, check_device
from kernelctl.nn.swapping import swap


def load(checkpoint: str | Path, *, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    """Return the swapped transformers model in a folder, or under a hub name, with its quantised weights kept packed.

    `dtype` is that of the activations, and defaults to the config's if that has 16 bits, or else to bfloat16.
    `device` defaults to the current GPU. No other quantisation library is used, and none of the checkpoint's code.
    """
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"load: dtype must be torch.bfloat16 or torch.float16, not {dtype!r}")
    if DEVICE_TYPE == "cuda" and not torch.cuda.is_available():
        raise MachineError("load: torch finds no GPU")
    try:
        place = torch.device(DEVICE_TYPE if device is None else device)
    except (RuntimeError, TypeError):
        raise InputError(f'load: device must be one GPU, such as "cuda:0", not {device!r}') from None
    if place.type == "cuda" and place.index is None:  # other threads do the reading, and each has its own current GPU
        place = torch.device("cuda", torch.cuda.current_device())
    try:
        check_device(place)
    except CannotSwap:
        raise InputError(f"load: device must be an NVIDIA GPU of sm80 or later, and {place} is not") from None
    try:
        from kernelctl.nn.checkpoint_model import read_model
    except ImportError as error:
        raise MachineError(f"load needs transformers 5.17 or later: {error}") from None
    model = read_model(checkpoint, dtype, place)
    swap(model)
    return model
