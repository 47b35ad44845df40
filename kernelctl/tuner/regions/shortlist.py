"""This module picks the bounded set of configs that a selector chooses from, and fits the final network to them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from kernelctl.spec.fitted.features import Floats
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import MAX_SIZE
from kernelctl.tuner.regions.measurements import Measurements
from kernelctl.tuner.regions.training import Rows

MAX_CUBINS, MAX_CONFIGS = 64, 192
UNSERVED = 4.0  # the loss, in log2 of time, at a problem that no kept config suits
TAIL = 10.0  # the weight of a loss's square, so that a rare large loss counts for more than its share
LEAST_GAIN = 5e-5  # in the mean loss, for a further config
CONTENDS_WITHIN = 0.06  # in log2 of time
REACH = 1.5  # a config is scored up to this factor beyond the sizes where it was predicted to contend


@dataclass(frozen=True)
class Prediction:
    """A `Prediction` has the networks' joint opinion of every config at a problem that need not have been measured."""

    case: Case
    rows: Rows  # with the mean of the predictions as its times
    cautious: Floats  # that mean, plus how much they disagree


def predict(measurements: Measurements, cases: Sequence[Case]) -> list[Prediction]:
    """Return a prediction for each case that some config suits."""
    predictions = []
    for case in cases:
        if len((rows := measurements.working(case)).configs):
            guesses = np.array([network.predict(rows) for network in measurements.networks])
            mean = guesses.mean(axis=0)
            predictions.append(Prediction(case, rows._replace(log_times=mean), mean + guesses.std(axis=0)))
    return predictions


def choose_configs(
    measurements: Measurements,
    predictions: Sequence[Prediction],
    cubins_of: Callable[[Candidate], Collection[str]],
    max_configs: int | None,
) -> list[int]:
    """Return the indices of configs that together lose little, added greedily for their gain per new cubin."""
    configs, counts = measurements.configs.configs, measurements.counts
    losses = np.full((len(predictions), len(configs)), UNSERVED)
    for row, each in zip(losses, predictions, strict=True):
        row[each.rows.configs] = np.minimum(each.cautious - each.cautious.min(), UNSERVED / 2)
    # A config that was never timed is not kept.
    timings = np.array([counts[config] * (config not in measurements.faults) for config in configs])
    losses = np.where(timings > 0, losses, UNSERVED)
    losses += TAIL * losses**2
    needs = [set(cubins_of(config)) if count else set() for config, count in zip(configs, timings, strict=True)]
    kept: list[int] = []
    cubins: set[str] = set()
    least = np.full(len(predictions), losses.max(initial=0) + 1e-9)
    while len(kept) < min(max_configs or MAX_CONFIGS, MAX_CONFIGS):
        new = np.array([len(each - cubins) for each in needs])
        gains = np.maximum(least[:, None] - losses, 0).mean(axis=0) / (new + 0.5)
        gains[(timings == 0) | (len(cubins) + new > MAX_CUBINS)] = -1
        if gains.max() < (LEAST_GAIN if kept else 0):
            break
        kept.append(int(gains.argmax()))
        cubins |= needs[kept[-1]]
        least = np.minimum(least, losses[:, kept[-1]])
    return sorted(kept)


def among(rows: Rows, kept: Sequence[int]) -> Rows:
    chosen = np.isin(rows.configs, kept)
    return Rows(rows.configs[chosen], rows.features[chosen], rows.log_times[chosen])


def limits(predictions: Sequence[Prediction], kept: Sequence[int]) -> dict[int, list[tuple[int, ...]]]:
    """Return, for each kept config, the least and the most of each size at which it is worth scoring."""
    names = predictions[0].case.manifest.lookup_sizes
    sizes = np.array([[each.case.problem[name] for name in names] for each in predictions])
    contends = np.zeros((len(predictions), max(kept) + 1), bool)
    for row, each in zip(contends, predictions, strict=True):
        if len((rows := among(each.rows, kept)).configs):
            second = np.sort(rows.log_times)[:2].max()
            row[rows.configs[rows.log_times <= max(second, rows.log_times.min() + CONTENDS_WITHIN)]] = True
    found = {}
    for index in kept:
        own = sizes[contends[:, index]] if contends[:, index].any() else sizes
        least, most = (own.min(axis=0) / REACH).astype(int), np.ceil(own.max(axis=0) * REACH).astype(int)
        ends = np.where(least <= sizes.min(axis=0), 0, least), np.where(most >= sizes.max(axis=0), MAX_SIZE, most)
        found[index] = [tuple(each.tolist()) for each in ends]
    return found
