"""This module fits a selector's network to measured times, by gradient descent in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.fitted.features import FEATURES, Floats
from kernelctl.spec.fitted.network import (
    FIRST_WIDTH,
    MAX_BIAS,
    MAX_VALUE,
    MAX_WEIGHT,
    ONE,
    SECOND_WIDTH,
    InputLayer,
    OutputLayers,
)
from kernelctl.spec.manifest.model import Candidate

LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.05
BATCH_PROBLEMS = 8
HUBER = 0.05  # in log2 of time; a larger error counts in proportion, and not as its square
SLOW_BY, LEAST_WEIGHT = 0.35, 0.04  # a config that is this much slower than the best, in log2, counts 1/e as much
ABSOLUTE_SHARE = 0.15  # of the loss is for the time itself; the rest is for each config's time against the others'

Indices = NDArray[np.intp]
Singles = NDArray[np.float32]


class Rows(NamedTuple):
    """`Rows` holds some configs' features at one problem, and perhaps their times."""

    configs: Indices  # into the list of all configs
    features: Floats  # a row for each config
    log_times: Floats  # log2 of microseconds, or empty


@dataclass(frozen=True)
class Encoding:
    """An `Encoding` says how configs and their features become the network's inputs."""

    variants: Indices  # of each config
    traits: Singles  # of each config: its variant, each param's value and logarithm, and its occupancy
    scaling: Floats  # of each variant, as in `InputLayer`

    @staticmethod
    def of(configs: Sequence[Candidate], occupancies: Sequence[int], samples: Sequence[Rows]) -> "Encoding":
        names = list(dict.fromkeys(config.variant.name for config in configs))
        variants = np.array([names.index(config.variant.name) for config in configs])
        keys: dict[tuple[object, ...], dict[int, float]] = {}
        for row, (config, occupancy) in enumerate(zip(configs, occupancies, strict=True)):
            keys.setdefault((config.variant.name,), {})[row] = 1
            for name, value in {**config.config, "occupancy": occupancy}.items():
                keys.setdefault((name, value), {})[row] = 0.5
                if not isinstance(value, str) and value > 0:
                    keys.setdefault((config.variant.name, name, "log"), {})[row] = float(np.log2(value))
        traits = np.zeros((len(configs), len(keys)), np.float32)
        for column, (key, values) in enumerate(keys.items()):
            numbers = np.array(list(values.values()))
            traits[list(values), column] = numbers - numbers.mean() if key[-1] == "log" else numbers
        features = np.concatenate([each.features for each in samples])
        owners = variants[np.concatenate([each.configs for each in samples])]
        return Encoding(variants, traits, np.array([_scaling(features[owners == v]) for v in range(len(names))]))

    def inputs(self, rows: Rows) -> Singles:
        """Return a row for each config, with its features in its variant's columns, and then its traits."""
        variants = self.variants[rows.configs]
        centre, scale, least, most = self.scaling[variants].transpose(1, 0, 2)
        blocks = np.zeros((len(variants), len(self.scaling), FEATURES), np.float32)
        blocks[np.arange(len(variants)), variants] = np.clip((rows.features - centre / ONE) * scale, least, most) / ONE
        return np.hstack([blocks.reshape(len(variants), -1), self.traits[rows.configs]])


class Network:
    """A `Network` predicts log2 of each config's time. It is a selector's network, before rounding to fixed point."""

    def __init__(self, encoding: Encoding, seed: int) -> None:
        self.encoding, self._rng = encoding, np.random.default_rng(seed)
        width = len(encoding.scaling) * FEATURES + encoding.traits.shape[1]
        shapes = [(width, FIRST_WIDTH, 0.1), (FIRST_WIDTH, SECOND_WIDTH, 0.2), (SECOND_WIDTH, 1, 0.05)]
        self._weights = [self._rng.normal(0, spread, shape).astype(np.float32) for *shape, spread in shapes]
        self._biases = [np.full(weights.shape[1], 0.1, np.float32) for weights in self._weights]

    def predict(self, rows: Rows) -> Floats:
        return np.asarray(self._layers(self.encoding.inputs(rows))[-1][:, 0] + rows.features[:, 0])

    def fit(self, samples: Sequence[Rows], steps: int) -> "Network":
        """Take steps of Adam, each on a few whole problems, since what matters is the order within a problem."""
        inputs = [self.encoding.inputs(each) for each in samples]
        targets = [(each.log_times - each.features[:, 0]).astype(np.float32) for each in samples]
        slowness = (each.log_times - each.log_times.min() for each in samples)
        shares = [np.exp(-each / SLOW_BY, dtype=np.float32) + LEAST_WEIGHT for each in slowness]
        shares = [each / each.sum() for each in shares]
        parameters = [*self._weights, *self._biases]
        means, squares = ([np.zeros_like(each) for each in parameters] for _ in range(2))
        for step, chosen in enumerate(self._rng.integers(len(samples), size=(steps, BATCH_PROBLEMS)), 1):
            x, target, share = (np.concatenate([each[i] for i in chosen]) for each in (inputs, targets, shares))
            counts = np.array([len(targets[i]) for i in chosen])
            starts, layers = np.cumsum(counts) - counts, self._layers(x)
            error = layers[-1][:, 0] - target
            slope = share * np.clip(error - np.repeat(np.add.reduceat(share * error, starts), counts), -HUBER, HUBER)
            slope -= share * np.repeat(np.add.reduceat(slope, starts), counts)
            slope += ABSOLUTE_SHARE * share * np.clip(error, -HUBER, HUBER)
            rate = LEARNING_RATE * min(step / 50, 1) * (1 + np.cos(np.pi * step / steps)) / 2
            for index, gradient in enumerate(self._gradients(layers, slope[:, None])):
                means[index] += 0.1 * (gradient - means[index])
                squares[index] += max(0.01, 1 / step) * (gradient * gradient - squares[index])
                parameters[index] *= float(1 - rate * WEIGHT_DECAY * (index < len(self._weights)))
                parameters[index] -= float(rate) * means[index] / (np.sqrt(squares[index]) + 1e-7)
        return self

    def rounded(self, configs: Sequence[Indices]) -> tuple[list[InputLayer], OutputLayers]:
        """Return the network in fixed point. `configs` has a list for each variant that is kept, of its configs."""
        encoding, (first, second, last) = self.encoding, self._weights
        of_traits, layers = first[len(encoding.scaling) * FEATURES :], []
        for own in configs:
            variant = encoding.variants[own[0]]
            weights = _fixed(first[variant * FEATURES : (variant + 1) * FEATURES].T, MAX_WEIGHT)
            biases = _fixed((encoding.traits[own] @ of_traits + self._biases[0]).T, MAX_BIAS)
            layers.append(InputLayer(encoding.scaling[variant], weights * (encoding.scaling[variant][1] != 0), biases))
        output = np.append(_fixed(last[:, 0], MAX_WEIGHT), _fixed(self._biases[2], MAX_BIAS))
        return layers, OutputLayers(_fixed(second.T, MAX_WEIGHT), _fixed(self._biases[1], MAX_BIAS), output)

    def _layers(self, inputs: Singles) -> list[Singles]:
        layers = [inputs]
        for weights, biases in zip(self._weights, self._biases, strict=True):
            sums = layers[-1] @ weights + biases
            layers.append(sums if weights is self._weights[-1] else np.clip(sums, 0, MAX_VALUE / ONE))
        return layers

    def _gradients(self, layers: list[Singles], slope: Singles) -> list[Singles]:
        of_weights: list[Singles] = []
        of_biases: list[Singles] = []
        for index in reversed(range(len(self._weights))):
            of_weights.insert(0, layers[index].T @ slope)
            of_biases.insert(0, slope.sum(axis=0))
            if index:
                slope = slope @ self._weights[index].T * (layers[index] > 0)
        return [*of_weights, *of_biases]


def _scaling(features: Floats) -> Floats:
    """Return each feature's centre, scale and limits. One that never varied gets a scale of 0."""
    if not len(features):
        return np.zeros((4, FEATURES))
    centre, spread = np.rint(features.mean(axis=0) * ONE), features.std(axis=0)
    scale = np.where(spread > 1e-3, np.rint(ONE / np.maximum(spread, 1 / 16)), 0)
    limits = [np.rint((end - centre / ONE) * scale) for end in (features.min(axis=0), features.max(axis=0))]
    return np.array([centre, scale, *np.clip(limits, -MAX_VALUE, MAX_VALUE)])


def _fixed(values: NDArray[np.floating], limit: int) -> Floats:
    return np.asarray(np.clip(np.rint(values.astype(float) * ONE), -limit, limit))
