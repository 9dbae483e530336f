"""A Gaussian process that says how far a setting would score below the incumbent.

A score is the sum of a curve for each knob, a smooth term for how knobs interact, an offset for the code, and
noise. A knob's value is its position across its range, from 0 to 1. Shapes are written with K knobs and N runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nightlab.agents.history import Run

Array = NDArray[np.float64]
Flags = NDArray[np.bool_]
Rungs = NDArray[np.int64]  # (setting, K): a row of `ladders` for each knob

# Before any run, a knob's curve is a bowl, give or take a slope, a bend and ripples: all times the knob's weight.
BOWL, SLOPE, BEND, RIPPLE, RIPPLE_WIDTH = 1.5, 1.2, 0.8, 0.12, 0.25
UNORDERED = 0.5  # the spread of choices that have no order
FAITH = 0.3  # the bowl's bottom lies this far from the middle of the range towards the first run's value
WEIGHT = 0.015  # bits per byte
INTERACTION, INTERACTION_WIDTH = 0.2, 0.6
# How far the runs may move these, as standard deviations of their logarithms.
KNOB_SPREAD, COMMON_SPREAD, INTERACTION_SPREAD, NOISE_SPREAD = 1.2, 1.5, 0.7, 0.3
FITTING_STEPS = 12
MISFIT = 0.12  # a run's share of its distance from the best that counts as noise, so that the fit is best near the best
CODE_EFFECT = 0.01  # bits per byte


class Sizes(NamedTuple):
    weights: Array  # (K,): how much each knob matters
    interaction: float
    noise: float


class Forecast:
    def __init__(
        self, runs: Sequence[Run], seen: Array, ladders: Array, incumbent: Rungs, is_ordered: Flags, noise: float
    ) -> None:
        """`seen` (N, K) holds the runs' positions, and `ladders` (rung, K) those that may be asked about."""
        self._ladders, self._is_ordered = ladders, is_ordered
        self._bottom = 0.5 + FAITH * (seen[0].clip(0, 1) - 0.5)
        self._sizes, self._precision, self._pull = self._fit(runs, seen, noise)

        # Each knob's part in a forecast is worked out once for each rung. The last anchor is the incumbent.
        self._anchors = np.vstack([seen, ladders[incumbent, np.arange(len(incumbent))]])
        weights = self._sizes.weights
        self._rung_means = weights * self._bowls(ladders)
        self._rung_variances = weights**2 * self._curves(ladders, ladders)
        self._rung_covariances = weights**2 * self._curves(ladders[:, None], self._anchors)
        self._incumbent = self._prior(incumbent[None])

    def gain(self, rungs: Rungs) -> tuple[Array, Array]:
        """The mean and the standard deviation of the incumbent's true score less each setting's."""
        (mean, variance, covariance), (its_mean, its_variance, its_covariance) = self._prior(rungs), self._incumbent
        with_runs = (its_covariance - covariance)[:, :-1]
        variance = variance + its_variance - 2 * covariance[:, -1] - (with_runs @ self._precision * with_runs).sum(1)
        return its_mean - mean + with_runs @ self._pull, np.sqrt(np.maximum(variance, 1e-14))

    def _prior(self, rungs: Rungs) -> tuple[Array, Array, Array]:
        """Each setting's mean, its variance, and its covariance with each anchor."""
        knobs = np.arange(rungs.shape[1])
        covariance = _interactions(self._ladders[rungs, knobs], self._anchors, self._sizes)
        covariance += self._rung_covariances[rungs, :, knobs].sum(1)
        variance = self._rung_variances[rungs, knobs].sum(1) + self._sizes.interaction**2
        return self._rung_means[rungs, knobs].sum(1), variance, covariance

    def _fit(self, runs: Sequence[Run], seen: Array, noise: float) -> tuple[Sizes, Array, Array]:
        """The most probable sizes, the runs' inverse covariance, and that times their residuals."""
        scores, excess = _tempered(runs, noise)
        known = _code_offsets(runs) + np.diag((MISFIT * excess) ** 2)
        curves, bowls = self._curves(seen[:, None], seen), self._bowls(seen)
        spreads = np.array([KNOB_SPREAD] * seen.shape[1] + [COMMON_SPREAD, INTERACTION_SPREAD, NOISE_SPREAD])
        logs, strides, previous = np.zeros_like(spreads), np.full_like(spreads, 0.4), np.zeros_like(spreads)
        for _ in range(FITTING_STEPS + 1):
            weights = WEIGHT * np.exp(logs[:-3] + logs[-3])
            total = float(np.linalg.norm(weights))
            sizes = Sizes(weights, INTERACTION * total * np.exp(logs[-2]), noise * np.exp(logs[-1]))
            interactions = _interactions(seen, seen, sizes)
            precision = np.linalg.inv(curves @ weights**2 + interactions + known + sizes.noise**2 * np.eye(len(seen)))
            pull = precision @ (scores - bowls @ weights)

            # Climb the log posterior by the signs of its gradient, halving a stride that overshoots.
            surprise = np.outer(pull, pull) - precision
            by_interaction = (interactions * surprise).sum()
            by_weight = weights**2 * (np.tensordot(surprise, curves) + by_interaction / total**2)
            by_weight += weights * (pull @ bowls)
            by_noise = sizes.noise**2 * surprise.trace()
            signs = np.sign(np.array([*by_weight, by_weight.sum(), by_interaction, by_noise]) - logs / spreads**2)
            strides[signs * previous < 0] /= 2
            logs, previous = logs + strides * signs, signs
        return sizes, precision, pull

    def _bowls(self, at: Array) -> Array:
        return np.where(self._is_ordered, BOWL * (at - self._bottom) ** 2, 0)

    def _curves(self, a: Array, b: Array) -> Array:
        """The covariance of each knob's curve between two positions."""
        product = (a - self._bottom) * (b - self._bottom)
        ripples = RIPPLE**2 * np.exp(-0.5 * ((a - b) / RIPPLE_WIDTH) ** 2)
        ordered = SLOPE**2 * product + (BEND * product) ** 2 + ripples
        return np.asarray(np.where(self._is_ordered, ordered, UNORDERED**2 * (a == b)))


def _interactions(a: Array, b: Array, sizes: Sizes) -> Array:
    """Knobs that matter more interact more."""
    stretch = np.sqrt(sizes.weights / sizes.weights.sum()) / INTERACTION_WIDTH
    a, b = a * stretch, b * stretch
    return np.asarray(sizes.interaction**2 * np.exp(a @ b.T - (a * a).sum(1)[:, None] / 2 - (b * b).sum(1) / 2))


def _tempered(runs: Sequence[Run], noise: float) -> tuple[Array, Array]:
    """The scores, with any that diverged pulled in, and how far each lies above the best of its code."""
    best = {run.code: run.val_bpb for run in sorted(runs, key=lambda run: -run.val_bpb)}
    floor = np.array([best[run.code] for run in runs])
    excess = np.array([run.val_bpb for run in runs]) - floor
    knee = 5 * max(float(np.median(excess)), 10 * noise)
    excess = knee * np.log1p(excess / knee)
    return floor - floor.min() + excess, excess


def _code_offsets(runs: Sequence[Run]) -> Array:
    """Their covariance (N, N). Each code's offset is its parent's, plus a step that may explain its whole change."""
    paths: dict[int | None, Array] = {}
    for index, run in enumerate(runs):
        if run.code not in paths:
            parent = paths.get(run.parent_code)
            path = paths[run.code] = np.zeros(len(runs)) if parent is None else parent.copy()
            path[index] = 1 if parent is None else np.hypot(CODE_EFFECT, run.change)
    steps = np.array([paths[run.code] for run in runs])
    return np.asarray(steps @ steps.T)
