"""This module reads and writes the JSON file of a kernel's fitted selectors, which lies beside its table."""

import base64
import binascii
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.errors import InputError
from kernelctl.files import read_input
from kernelctl.spec.document import DocValue
from kernelctl.spec.entry import read_entry
from kernelctl.spec.fitted.features import FEATURES, Floats
from kernelctl.spec.fitted.model import FittedConfig, FittedModel, FittedVariant, HeldOutProblem
from kernelctl.spec.fitted.network import (
    FIRST_WIDTH,
    MAX_BIAS,
    MAX_VALUE,
    MAX_WEIGHT,
    SECOND_WIDTH,
    InputLayer,
    OutputLayers,
)
from kernelctl.spec.json_text import parse_json
from kernelctl.spec.manifest.model import Manifest, Problem
from kernelctl.spec.size_range import as_written, read_problem_and_ranges, resized
from kernelctl.spec.target import GpuModel
from kernelctl.wording import counted

FORMAT = 1
SUFFIX = ".selectors.json"
MAX_SELECTOR_BYTES = 200 << 10
NO_ROOM = "one more selector would take it past the limit of 200 KiB; give --tables another folder"
_SHARED = ("sms", "checked", "method", "device")  # of a model's entries; the file has them once
_MAX_SCALING = (1 << 20, 1 << 20, MAX_VALUE, MAX_VALUE)


def selectors_path(table: Path) -> Path:
    return table.with_name(table.stem + SUFFIX)


def read_document(path: Path, owner: tuple[str, str] | None = None) -> DocValue:
    """Return the list of models in a file, still unread. `owner` is the kernel and GPU model that it must be for."""
    document = parse_json(read_input(path, 1 << 20), path)
    document.check_format(FORMAT)
    fields = document.fields(["format", "kernel", "gpu", "selectors"])
    kernel, gpu = fields["kernel"].text(), fields["gpu"].text()
    if owner and (kernel.casefold(), gpu.lower()) != (owner[0].casefold(), owner[1]):
        raise document.error(f"these selectors are for {kernel} on {gpu}, not {owner[0]} on {owner[1]}")
    return fields["selectors"]


def selectors_text(kernel: str, gpu: GpuModel, models: Sequence[FittedModel]) -> str:
    """Return the file's text, with a line for each config and each array."""

    def lines(value: Any, depth: int) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(lines(each, depth + 1) for each in value) + "\n]"
        if isinstance(value, dict) and depth <= 4 and not {"us", "sizes"} & value.keys() and depth % 2 == 0:
            return "{\n" + ",\n".join(f"{json.dumps(k)}: {lines(v, depth + 1)}" for k, v in value.items()) + "\n}"
        return json.dumps(value, separators=(",", ":"))

    document = {"format": FORMAT, "kernel": kernel, "gpu": gpu.name}
    return lines(document | {"selectors": [model_to_json(model, gpu) for model in models]}, 0) + "\n"


def model_to_json(model: FittedModel, header: GpuModel) -> dict[str, Any]:
    if model.outdated:
        return dict(model.row)
    first, output = model.entries[0].to_json(header), model.output

    def config_to_json(config: FittedConfig) -> dict[str, Any]:
        row = {key: value for key, value in config.entry.to_json(header).items() if key not in _SHARED}
        row["problem"] = {each.axis: config.entry.problem[each.axis] for each in model.region}
        return row | {"occupancy": config.occupancy, "least": config.least, "most": config.most}

    variants = [
        {
            "scaling": variant.layer.scaling.astype(int).tolist(),
            "weights": _packed(variant.layer.weights),
            "biases": _packed(variant.layer.biases),
            "configs": list(map(config_to_json, variant.configs)),
        }
        for variant in model.variants
    ]
    return {
        "problem": as_written(model.problem, *model.region),
        **{key: first[key] for key in _SHARED if key in first},
        **({"partial": True} if model.partial else {}),
        **{key: getattr(model, key) for key in ("problems", "measurements", "features", "neighbour_distance")},
        "held_out": [each._asdict() for each in model.held_out],
        **{key: _packed(getattr(output, key)) for key in ("weights", "biases", "output")},
        "variants": variants,
    }


def read_model(manifest: Manifest, gpu: GpuModel, row: DocValue) -> FittedModel:
    """Return one model. If the manifest no longer has one of its configs, it is marked `outdated`."""
    required = ["problem", "problems", "measurements", "features", "neighbour_distance", "held_out"]
    fields = row.fields([*required, "weights", "biases", "output", "variants"], [*_SHARED, "partial"])
    problem, region = read_problem_and_ranges(manifest, fields["problem"])
    shared = {key: fields[key].value for key in _SHARED if key in fields}
    variants = tuple(_read_variant(manifest, gpu, problem, shared, each) for each in fields["variants"].elements())
    if not variants or not region:
        raise row.error("a selector needs ranges and configs")
    model = FittedModel(
        manifest,
        variants[0].configs[0].entry.gpu,
        problem,
        region,
        variants[0].configs[0].entry.sms,
        variants,
        OutputLayers(
            _unpacked(fields["weights"], (SECOND_WIDTH, FIRST_WIDTH), MAX_WEIGHT),
            _unpacked(fields["biases"], (SECOND_WIDTH,), MAX_BIAS),
            _unpacked(fields["output"], (SECOND_WIDTH + 1,), MAX_WEIGHT),
        ),
        fields["features"].text(),
        fields["neighbour_distance"].number(),
        read_held_out(fields["held_out"]),
        fields["problems"].integer(),
        fields["measurements"].integer(),
        "partial" in fields and fields["partial"].flag(),
    )
    reasons = [entry.outdated for entry in model.entries if entry.outdated]
    if any(len(config.least) != len(manifest.lookup_sizes) for variant in variants for config in variant.configs):
        reasons.append(
            str(row.error("it was fitted for other sizes than the manifest has; run `kernelctl tune --stale`"))
        )
    if reasons:
        return replace(model, variants=(), outdated=reasons[0], row=row.value)
    return model


def read_held_out(item: DocValue) -> tuple[HeldOutProblem, ...]:
    problems = []
    for fields in (each.fields(HeldOutProblem._fields) for each in item.elements()):
        sizes = {name: size.integer() for name, size in fields["sizes"].named().items()}
        us, best_us = fields["us"].number(), fields["best_us"].number()
        if min(us, best_us) < 1e-6 or max(us, best_us) > 1e12:
            raise fields.parent.error("has an impossible time")
        problems.append(HeldOutProblem(sizes, us, best_us, fields["tried"].integer()))
    return tuple(problems)


def _read_variant(
    manifest: Manifest, gpu: GpuModel, problem: Problem, shared: dict[str, Any], item: DocValue
) -> FittedVariant:
    fields, configs = item.fields(["scaling", "weights", "biases", "configs"]), []
    for each in fields["configs"].elements():
        row, at = dict(each.pairs()), problem
        for axis, size in each.child("problem", row.get("problem")).fields(optional=manifest.lookup_sizes).items():
            at = resized(manifest, at, axis, size.integer(1))
        count = len(row["least"]) if isinstance(row.get("least"), list | tuple) else len(manifest.lookup_sizes)
        least, most = (_integers(each.child(key, row.pop(key, None)), count) for key in ("least", "most"))
        occupancy = each.child("occupancy", row.pop("occupancy", None)).integer(1)
        entry = read_entry(manifest, gpu, each.holding({**row, **shared, "problem": dict(at)}))
        configs.append(FittedConfig(entry, occupancy, least, most))
    if not configs or len({each.entry.candidate.variant for each in configs if not each.entry.outdated}) > 1:
        raise fields["configs"].error("expected the configs of one variant")
    rows = fields["scaling"].elements()
    if len(rows) != len(_MAX_SCALING):
        raise fields["scaling"].expected(f"{len(_MAX_SCALING)} rows")
    scaling = [_integers(row, FEATURES, -limit, limit) for row, limit in zip(rows, _MAX_SCALING, strict=True)]
    weights = _unpacked(fields["weights"], (FIRST_WIDTH, FEATURES), MAX_WEIGHT)
    biases = _unpacked(fields["biases"], (FIRST_WIDTH, len(configs)), MAX_BIAS)
    return FittedVariant(tuple(configs), InputLayer(np.array(scaling, float), weights, biases))


def _integers(item: DocValue, count: int, least: int = 0, most: int = 1 << 53) -> tuple[int, ...]:
    values = item.value if isinstance(item.value, list | tuple) else []
    if len(values) != count or not all(type(value) is int and least <= value <= most for value in values):
        raise item.expected(f"{counted(count, 'whole number')} from {least} to {most}")
    return tuple(values)


def _packed(array: Floats) -> str:
    """Return an array of whole numbers as the Base64 of little-endian 16-bit integers, row by row."""
    return base64.b64encode(array.astype("<i2").tobytes()).decode()


def _unpacked(item: DocValue, shape: tuple[int, ...], limit: int) -> Floats:
    try:
        array = np.frombuffer(base64.b64decode(item.text(), validate=True), "<i2").reshape(shape).astype(float)
    except (binascii.Error, ValueError, InputError):
        array = None
    if array is None or np.abs(array).max() > limit:
        raise item.expected(f"Base64 for {math.prod(shape)} 16-bit integers of at most {limit}")
    return array
