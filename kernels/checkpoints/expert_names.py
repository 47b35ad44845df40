"""This module finds a layer's experts among a checkpoint's tensors, under the names that models give them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kernelctl.errors import InputError, unknown
from kernelctl.kernels.checkpoints.files import CheckpointFiles
from kernelctl.kernels.checkpoints.layer_tensors import ExpertSlice, LayerTensors
from kernelctl.wording import counted

# The layers of an expert that is a module of its own: what W1 is stacked from, and last W2.
_NAMINGS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)
# The stems of tensors that stack all experts, for W1 and W2.
_STACKED_NAMINGS = (("gate_up_proj", "down_proj"), ("up_proj", "down_proj"), ("input_linear", "output_linear"))
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_OF_EXPERT = re.compile(r"((?:.*?\.)?experts)(?:\..*)?|(.*moe)\.(?:input|output)_linear")


@dataclass(frozen=True)
class ExpertNames:
    """An `ExpertNames` gives each expert's layers: those that W1 is stacked from, and last W2."""

    count: int
    layers_of: Callable[[int], Sequence[LayerTensors]]
    gate_order: str


def experts_module(module: str) -> str | None:
    """Return the module that holds all the experts, if this is that one or a layer of theirs."""
    found = _OF_EXPERT.fullmatch(module)
    return found and (found[1] or found[2])


def find_experts(files: CheckpointFiles, module: str) -> ExpertNames:
    """Return the experts of a module such as `model.layers.0.mlp.experts`."""
    names = _find_experts(files, module)
    # Tokens that chose a lost expert would silently get nothing. A model's parts may differ in their counts.
    stated = [(each[key], key) for each in files.sections for key in _COUNTS if type(each.get(key)) is int]
    count, key = min(((count, key) for count, key in stated if count > 1), default=(0, ""))
    if count > names.count:
        experts = counted(names.count, "expert")
        raise InputError(f"{files.source}: {module} has {experts}, but the config's {key} is {count}")
    return names


def _find_experts(files: CheckpointFiles, module: str) -> ExpertNames:
    start = f"{module}."
    inside = [name.removeprefix(start).split(".") for name in files.file_of if name.startswith(start)]
    if numbered := [path for path in inside if path[0].isdecimal() and len(path) > 2]:
        count, present = len({path[0] for path in numbered}), {path[1] for path in numbered}
        if not (naming := next((names for names in _NAMINGS if set(names) == present), None)):
            raise _unknown_naming(files, module, present, _NAMINGS)
        return ExpertNames(
            count,
            lambda index: [LayerTensors(files, f"{start}{index}.{name}") for name in naming],
            "none" if naming[0] == "up_proj" else "gate_first",
        )
    present = {re.sub("(?<=_proj)_.*", "", path[0]) for path in inside}
    if "gate_proj" not in present:
        for stems in _STACKED_NAMINGS:
            if present >= set(stems):
                return _stacked(files, start + stems[0], start + stems[1], is_gated=stems[0] != "up_proj")
    if module in (modules := list(filter(None, map(experts_module, files.members)))):
        raise _unknown_naming(files, module, present, _STACKED_NAMINGS)
    if not modules:
        raise InputError(f"{files.source}: {module} is not a module of experts, and the checkpoint has none")
    raise InputError(f"{files.source}: {unknown('module of experts', module, modules)}")


def _stacked(files: CheckpointFiles, first: str, second: str, is_gated: bool) -> ExpertNames:
    is_mxfp4 = f"{first}_blocks" in files.file_of
    shapes = [_stacked_shape(files, stem) for stem in (first, second)]
    # Llama 4, gpt-oss and Qwen3-VL store [E, K, N]. W1 has twice W2's width, so the shapes tell.
    is_transposed = is_gated and not is_mxfp4 and shapes[0][1:] == (shapes[1][2], 2 * shapes[1][1])
    model_type = files.config.get("model_type")
    if is_transposed and model_type is None:
        raise InputError(
            f"{files.source}: {first} is [E, K, N], and only the model_type in config.json can tell whether its gate "
            "and up alternate"
        )
    count = shapes[0][0]
    return ExpertNames(
        count,
        lambda index: [ExpertSlice(files, stem, index, count, is_transposed) for stem in (first, second)],
        "none" if not is_gated else "interleaved" if is_mxfp4 or model_type == "gpt_oss" else "gate_first",
    )


def _stacked_shape(files: CheckpointFiles, stem: str) -> tuple[int, ...]:
    name = next((name for name in (f"{stem}_blocks", f"{stem}.weight") if name in files.file_of), stem)
    if name not in files.file_of:
        raise InputError(f"{files.source}: {stem} is missing, or is stacked in a format that cannot be read")
    if len(shape := files.stored(name).shape) < 3 or not shape[0]:
        raise InputError(f"{files.source}: {name} must have a matrix for each expert, not the shape {list(shape)}")
    return shape


def _unknown_naming(
    files: CheckpointFiles, module: str, present: Collection[str], namings: Sequence[Sequence[str]]
) -> InputError:
    expected = "; or ".join(map(", ".join, namings))
    return InputError(f"{files.source}: the experts of {module} have {', '.join(sorted(present))}; expected {expected}")
