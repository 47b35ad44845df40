"""This module gives one layer's tensors by their last names, such as `qweight`, and checks them as it does."""

from collections.abc import Collection, Sequence

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.errors import InputError
from kernelctl.kernels.checkpoints.files import CheckpointFiles

FLOATS = ("F16", "BF16", "F32")
# These quantise a layer's results or the KV cache, which is for whoever uses the results to do or not.
_OF_RESULTS = ("output_scale", "output_zero_point", "k_scale", "v_scale", "q_scale", "kv_scale")


class LayerTensors:
    """A `LayerTensors` has the tensors of a linear layer that is a module of its own."""

    def __init__(self, files: CheckpointFiles, layer: str) -> None:
        self.files, self.layer = files, layer
        self.keys = {last: f"{layer}.{last}" for last in files.members.get(layer, ())}

    def has(self, name: str) -> bool:
        return name in self.keys

    def full_name(self, name: str) -> str:
        """Return the checkpoint's name and the tensor's, for an error."""
        return f"{self.files.source}: {self.keys.get(name, f'{self.layer}.{name}')}"

    def error(self, name: str, message: str) -> InputError:
        return InputError(f"{self.full_name(name)} {message}")

    def type_of(self, name: str) -> str | None:
        return self.files.stored(self.keys[name]).dtype if self.has(name) else None

    def allow_only(self, *names: str) -> None:
        """Refuse a layer with any other tensor than these and its bias, since that may change what they mean."""
        for name in sorted(self.keys.keys() - {*names, "bias", *_OF_RESULTS}):
            raise self.error(name, f"cannot be run beside {', '.join(filter(self.has, names))}")

    def read_as_stored(
        self, name: str, types: Collection[str], shape: Sequence[int | None] | None, why: str = ""
    ) -> Array:
        """Return a tensor, after checking its type, and its shape unless that is None.

        An extent of None may be any above 0. `why` tells the user where the other extents come from.
        """
        if not self.has(name):
            raise self.error(name, "is missing")
        if (dtype := self.type_of(name)) not in types:
            raise self.error(name, f"must be {' or '.join(types)}, not {dtype}")
        values = self._load(name)
        if shape is not None and (
            values.ndim != len(shape)
            or not values.size
            or any(want not in (None, got) for got, want in zip(values.shape, shape, strict=True))
        ):
            wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
            raise self.error(name, f"must have shape [{wanted}]{why and f' ({why})'}, not {list(values.shape)}")
        return values

    def read(self, name: str, types: Collection[str], shape: Sequence[int | None] | None, why: str = "") -> Array:
        """Return the same in a type of NumPy's own, after checking too that its floats are finite."""
        values = self.read_as_stored(name, types, shape, why)
        if self.type_of(name) in ("BF16", "F8_E8M0", "F8_E4M3"):
            values = values.astype(np.float32)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise self.error(name, "has a value that is not finite")
        return values

    def read_one(self, name: str, types: Collection[str]) -> Array:
        """Return a tensor of one element, in whatever shape it is stored, with the shape [1]."""
        if (values := self.read(name, types, None)).size != 1:
            raise self.error(name, f"must have one element, not the shape {list(values.shape)}")
        return values.reshape(1)

    def _load(self, name: str) -> Array:
        return self.files.stored(self.keys[name]).read()


class ExpertSlice(LayerTensors):
    """An `ExpertSlice` is one expert's layer, in tensors that stack every expert's along their first axis.

    Their names share a stem: the weight is `down_proj` or `down_proj.weight`, and beside it are `down_proj_bias`,
    `down_proj_scale_inv` and the like.
    """

    def __init__(self, files: CheckpointFiles, stem: str, index: int, count: int, is_transposed: bool) -> None:
        super().__init__(files, stem)
        self._index, self._count, self._is_transposed = index, count, is_transposed
        module, _, start = stem.rpartition(".")
        for last in files.members.get(module, ()):
            if last.startswith(start):
                rest = last.removeprefix(start)
                self.keys[rest[1:] if rest in ("_bias", "_activation_scale") else f"weight{rest}"] = f"{module}.{last}"

    def _load(self, name: str) -> Array:
        stored = self.files.stored(self.keys[name])
        if stored.shape[:1] != (self._count,):
            raise self.error(
                name, f"must have a first axis of {self._count} experts, not the shape {list(stored.shape)}"
            )
        values = stored.read(self._index)
        return values.T if self._is_transposed and values.ndim == 2 else values
