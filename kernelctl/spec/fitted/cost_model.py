"""This module makes a selector from a manifest's `cost` alone, for a target that has no table."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.entry import Entry
from kernelctl.spec.fitted.features import FEATURES, Floats, VariantFeatures, features_hash
from kernelctl.spec.fitted.model import FittedConfig, FittedModel, FittedVariant
from kernelctl.spec.fitted.network import FIRST_WIDTH, ONE, SECOND_WIDTH, InputLayer, OutputLayers
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Variant
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.size_range import MAX_SIZE, SizeRange, resized
from kernelctl.spec.space import Space, open_requirements
from kernelctl.spec.target import GpuModel

MAX_CONFIGS = 8  # beside the defaults, so that `preload` and a bundle can hold them all
LEAST_GAIN = 0.004  # in the mean of log2 of the cost, for a further config
DEFAULT_DISCOUNT = 72  # 5%, in log2 and fixed point: a `cost` is rough, and its author chose the default
PROBES, DRAWS, CONFIGS_OF_A_PROBE = 48, 600, 40
LARGEST, LARGEST_BYTES = 1 << 30, 4 << 30  # of a size that is served, and of a probe's tensors


def cost_model(
    manifest: Manifest, choices: Problem, gpu: GpuModel, variants: Sequence[Variant], occupancy: Callable[[Plan], int]
) -> FittedModel | None:
    """Return a selector over the defaults and a few other configs, which together cost little at any size.

    Return None if that would leave no choice. `occupancy` guesses how many blocks of a plan fit an SM.
    """
    cases = list(_probes(manifest, choices, gpu)) if variants and manifest.lookup_sizes else []
    found: dict[Candidate, FittedConfig] = {}
    limits = (0,) * len(manifest.lookup_sizes), (MAX_SIZE,) * len(manifest.lookup_sizes)
    for case in cases:
        space = Space(case, variants=variants)
        for config, plan in space.among(each for each in space.configs(CONFIGS_OF_A_PROBE) if each not in found):
            found[config] = FittedConfig(Entry(case.problem, config, gpu), occupancy(plan), *limits)
    # A default may be for problems that no probe is like.
    for config in (Candidate(variant, variant.default) for variant in variants if cases):
        if open_requirements(manifest, config, choices, gpu) is not None:
            found.setdefault(config, FittedConfig(Entry(cases[0].problem, config, gpu), 1, *limits))
    if len(found) < 2:
        return None
    by_variant = _by_variant(list(found.values()))
    costs = np.hstack([_log_costs(cases, own) for own in by_variant])
    configs = [config for own in by_variant for config in own]
    defaults = [index for index, config in enumerate(configs) if _is_default(config)]
    return model_of(manifest, [configs[index] for index in _cheapest_set(costs, defaults)])


def model_of(manifest: Manifest, configs: Sequence[FittedConfig]) -> FittedModel | None:
    """Return the selector that ranks these configs by their cost, or None if there are none.

    Its network only passes on one bias, which favours the defaults.
    """
    if not configs:
        return None
    problem, by_variant = configs[0].entry.problem, _by_variant(configs)
    for name in manifest.lookup_sizes:
        try:
            problem = resized(manifest, problem, name, LARGEST)
        except InputError:
            problem = {**problem, name: LARGEST}
    variants = []
    for own in by_variant:
        biases = np.eye(FIRST_WIDTH, 1) * [DEFAULT_DISCOUNT * _is_default(config) for config in own]
        variants.append(
            FittedVariant(own, InputLayer(np.zeros((4, FEATURES)), np.zeros((FIRST_WIDTH, FEATURES)), biases))
        )
    second, output = ONE * np.eye(SECOND_WIDTH, FIRST_WIDTH), -ONE * np.eye(1, SECOND_WIDTH + 1)[0]
    return FittedModel(
        manifest,
        configs[0].entry.gpu,
        problem,
        tuple(SizeRange(name, 1, LARGEST) for name in manifest.lookup_sizes),
        None,
        tuple(variants),
        OutputLayers(second, np.zeros(SECOND_WIDTH), output),
        features_hash(manifest, [own[0].entry.candidate.variant for own in by_variant]),
    )


def _is_default(config: FittedConfig) -> bool:
    return config.entry.candidate.config == config.entry.candidate.variant.default


def _by_variant(configs: Sequence[FittedConfig]) -> list[tuple[FittedConfig, ...]]:
    variants = dict.fromkeys(config.entry.candidate.variant for config in configs)
    return [tuple(each for each in configs if each.entry.candidate.variant is variant) for variant in variants]


def _probes(manifest: Manifest, choices: Problem, gpu: GpuModel) -> Iterator[Case]:
    """Yield problems whose sizes are random powers of two, which nearly any `require` allows."""
    rng, count = random.Random(0), 0
    names = [name for name, key in manifest.problem.items() if key.default is None and not key.choices]
    most = max(15, 28 // max(len(names), 1))
    for _ in range(DRAWS):
        # Where the manifest tells a batch from a layer's sizes, those are seldom small.
        layer = [name for name in names if manifest.batch_sizes and name not in manifest.batch_sizes]
        least = {name: 9 if name in layer and rng.random() < 0.75 else 0 for name in names}
        sizes = {name: 1 << rng.randint(least[name], most) for name in names}
        with suppress(InputError):
            case = Case.nominal(manifest, read_problem(manifest, DocValue({**choices, **sizes}, manifest.name)), gpu)
            case.check_contract()
            if not case.is_empty and case.nbytes <= LARGEST_BYTES:
                yield case
                if (count := count + 1) == PROBES:
                    return


def _log_costs(cases: Sequence[Case], configs: Sequence[FittedConfig]) -> Floats:
    """Return log2 of each config's cost at each case, or infinity where it is not legal."""
    features = VariantFeatures(cases[0], [each.entry.candidate for each in configs], [c.occupancy for c in configs])
    return np.array([np.where(each.standing > 0, each.logs[0], np.inf) for each in (features(c.scope) for c in cases)])


def _cheapest_set(costs: Floats, first: list[int]) -> list[int]:
    """Return the `first` columns, and those others that leave the least mean loss against each row's best."""
    costs = costs[np.isfinite(costs).any(axis=1)]
    losses = np.minimum(costs - costs.min(axis=1, keepdims=True), 4)
    kept, least = list(first), losses[:, first].min(axis=1, keepdims=True, initial=5)
    while len(kept) < len(first) + MAX_CONFIGS and len(losses):
        gains = np.maximum(least - losses, 0).mean(axis=0).round(6)
        if gains.max() < LEAST_GAIN:
            break
        kept.append(int(gains.argmax()))
        least = np.minimum(least, losses[:, kept[-1:]])
    return sorted(kept)
