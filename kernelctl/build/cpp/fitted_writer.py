"""This module writes a fitted selector as constant C++ data, which fitted.h evaluates."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from kernelctl.build.cpp.text import braces
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted import features, network
from kernelctl.spec.fitted.features import Floats, VariantFeatures
from kernelctl.spec.fitted.model import FittedModel, FittedVariant
from kernelctl.spec.fitted.program import OPERATIONS

SpanWriter = Callable[[str, Iterable[object]], str]
SMS_SLOT, OTHER_SLOT = -1, -2  # for the inputs that are the GPU's, and not the problem's


def fitted_constants() -> Iterator[str]:
    """Yield the constants that fitted.h shares with the Python code."""
    yield f"constexpr int feature_count = {features.FEATURES}, sms_slot = {SMS_SLOT};"
    yield f"constexpr int first_width = {network.FIRST_WIDTH}, second_width = {network.SECOND_WIDTH};"
    yield f"constexpr int fixed_point_bits = {network.ONE.bit_length() - 1}, max_network_value = {network.MAX_VALUE};"
    yield f"constexpr double legal = {features.LEGAL}, considered = {features.CONSIDERED};"
    yield f"constexpr double rival_share = {features.RIVAL_SHARE};"
    yield f"constexpr double least_feature = {features.LEAST_VALUE}, most_feature = {features.MOST_VALUE};"


class FittedWriter:
    """A `FittedWriter` gives the initialiser of a `FittedModel`, and defines its arrays through `span`."""

    def __init__(
        self, span: SpanWriter, slots: Mapping[str, int], config_of: Callable[[Entry], tuple[int, bool]]
    ) -> None:
        """`config_of` gives the index of an entry's config, and whether that config has been rejected."""
        self._span, self._slots, self._config_of = span, {**slots, "sms": SMS_SLOT}, config_of

    def __call__(self, model: FittedModel) -> str:
        least, most = zip(*(model.bounds(name) for name in model.manifest.lookup_sizes), strict=True)
        variants = map(self._variant, model.variants, model.variant_features)
        output = map(self._shorts, (model.output.weights, model.output.biases, model.output.output))
        limits = [self._span("Int", least), self._span("Int", most), model.sms or 0, _real(model.neighbour_distance)]
        return braces([*limits, self._span("FittedVariant", variants), *output])

    def _variant(self, variant: FittedVariant, its_features: VariantFeatures) -> str:
        instructions, columns = [], list[float]()
        for op, args, value, per_config in its_features.program.instructions:
            number = self._slots.get(value, OTHER_SLOT) if op == "input" else value or 0
            if op == "column":
                number = len(columns)
                columns += value
            instructions.append(braces([f"Op({list(OPERATIONS).index(op)})", per_config, braces(args), _real(number)]))
        configs = [
            braces(
                [
                    *self._config_of(each.entry),
                    self._span("Int", each.least),
                    self._span("Int", each.most),
                    self._shorts(biases),
                ]
            )
            for each, biases in zip(variant.configs, variant.layer.biases.T, strict=True)
        ]
        return braces(
            [
                self._span("Instruction", instructions),
                self._span("double", map(_real, columns)),
                its_features.standing,
                self._span("int", its_features.outputs),
                self._span("int", variant.layer.scaling.astype(int).ravel().tolist()),
                self._shorts(variant.layer.weights),
                self._span("FittedConfig", configs),
            ]
        )

    def _shorts(self, array: Floats) -> str:
        return self._span("std::int16_t", array.astype(int).ravel().tolist())


def _real(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return "std::numeric_limits<double>::quiet_NaN()" if math.isnan(value) else f"{'-' * (value < 0)}HUGE_VAL"
