"""What the night's runs say of the incumbent's true score. docs/verdict.md has the model.

A run scores level + effect + noise. The size of the noise, the size of edits' effects and the machine's drift are
unknown, so one Kalman filter runs for each guess at the three, weighted by how well it has predicted the night.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from nightlab.errors import LabError
from nightlab.night.observations import (
    WINDOW,
    Observation,
    highest_credible,
    spread_of_repeats,
    streak_in,
    without_streaks,
)

Array = NDArray[np.float64]

OPENING_RUNS = 3
DRY_SPELL = 40  # discards in a row that cast doubt on the level
REPEAT_EVERY = 100  # so that the window always holds a repeat
SURPRISE = 3.0  # noises from the level, past which a repeat is itself repeated
MAX_REPEATS_IN_A_ROW = 4
DOUBTED_NOISE, ENOUGH_REPEATS = 5, 6  # times the spread of the repeats; and how many of them settle it
WILD = 1.0  # bpb; the spread of runs that blow up


def _guesses() -> Array:
    """Rows of noise, size of effects, drift per run and prior weight, spread over orders of magnitude."""
    noises = [1e-6, 1e-5, *np.geomspace(5e-5, 0.05, 17)]
    # Sizes and drifts are in noises, each with its weight.
    sizes = {0.02: 2.0} | dict.fromkeys([0.15, 0.4, 0.8, 1.5, 3, 8, 25, 100, 500, 3e3, 2e4, 1e5], 1.0)
    drifts = {0.02: 1.0, 0.2: 0.3, 0.7: 0.3}
    guesses = [
        (noise, size * noise, drift * noise, sizes[size] * drifts[drift])
        for noise, size, drift in product(noises, sizes, drifts)
        if size * noise < WILD / 4
    ]
    return np.ascontiguousarray(np.transpose(guesses))


NOISE, SIZE, DRIFT, _PRIOR = _guesses()
_NOISE_VAR, _LOG_NOISE, _DRIFT_VAR = NOISE**2, np.log(NOISE), DRIFT**2


@dataclass(frozen=True)
class _Causes:
    """The ways in which a run can come by its score: a row for each, and a column for each guess."""

    share: Array
    effect: Array
    effect_var: Array
    noise_var: Array


def _causes(*rows: tuple[float, Array | float, Array | float, Array | float]) -> _Causes:
    table = [[np.broadcast_to(cell, NOISE.shape) for cell in column] for column in zip(*rows, strict=True)]
    share, effect, effect_sd, noise = np.array(table)
    return _Causes(share, effect, effect_sd**2, noise**2)


# Share, mean effect, sd of the effect, sd of the noise.
_EDIT = _causes(
    (0.12, 0, 0, NOISE),  # does nothing
    (0.62, 0.8 * SIZE, 0.74 * SIZE, NOISE),  # a small change, mostly for the worse
    (0.20, 1.5 * SIZE, 4.5 * SIZE, NOISE),  # a large one
    (0.03, 0, 4 * NOISE, NOISE),  # one that stands out, even on a night when no other has
    (0.02, 0, WILD, NOISE),
    (0.01, 12 * NOISE, 0, 8 * NOISE),  # the machine spoiled the run
)
_REPEAT = _causes(
    (0.87, 0, 0, NOISE),
    (0.02, 0, 0, 8 * NOISE),  # a fluke
    (0.01, 0, 0, WILD),
    (0.10, 0, 0, NOISE),  # the level has moved to where the last repeat put it: see _advance
)


@dataclass(frozen=True)
class _Filters:
    """For each guess: its probability, and the level's mean and variance if it is right."""

    weight: Array
    level: Array
    var: Array

    def level_and_sd(self) -> tuple[float, float]:
        mean = float(self.weight @ self.level)
        return mean, math.sqrt(self.weight @ (self.var + (self.level - mean) ** 2))

    def drifting(self) -> float:
        """0 unless the machine more likely than not drifts, and 1 if it surely does."""
        return max(0.0, 2 * float(self.weight @ (DRIFT > 0.1 * NOISE)) - 1)


@dataclass(frozen=True)
class Belief:
    level: float  # the incumbent's true val_bpb: the reported best
    level_sd: float
    noise: float  # the sd of one run
    gain: float  # over the baseline; positive is better
    gain_sd: float
    filters: _Filters = field(repr=False, compare=False)
    baseline: _Filters | None = field(repr=False, compare=False)  # as they stood before the first keep
    age: int = field(repr=False, compare=False)  # runs since then


def believe(history: Sequence[Observation]) -> Belief:
    """The state of the night after these runs, of which the first is the baseline."""
    if not history or history[0].kind != "repeat":
        raise LabError("A night's history must start with a run of the baseline.")
    runs = without_streaks(history)
    return (_believe_all if len(runs) <= WINDOW else _believe_latest)(runs)


@lru_cache(maxsize=WINDOW)  # a run then costs one step, and a late run the steps since its place
def _believe_all(runs: tuple[Observation, ...]) -> Belief:
    if len(runs) == 1:
        return _summary(_follow(runs), None, 0)
    before = _believe_all(runs[:-1])
    baseline = before.baseline or (before.filters if runs[-1].kind == "keep" else None)
    return _summary(_advance(before.filters, runs[-2], runs[-1]), baseline, before.age + (baseline is not None))


@lru_cache(maxsize=2)
def _believe_latest(runs: tuple[Observation, ...]) -> Belief:
    first_keep = next((index for index, run in enumerate(runs) if run.kind == "keep"), len(runs))
    age = len(runs) - first_keep
    return _summary(_follow(runs), _follow(runs[:first_keep]) if age else None, age)


def _summary(filters: _Filters, baseline: _Filters | None, age: int) -> Belief:
    level, level_sd = filters.level_and_sd()
    gain = gain_sd = 0.0
    if baseline:
        # Drift since the baseline can't be told from gain, so it widens the interval.
        start, start_sd = _Filters(filters.weight, baseline.level, baseline.var + age * _DRIFT_VAR).level_and_sd()
        gain, gain_sd = start - level, math.hypot(start_sd, level_sd)
    return Belief(level, level_sd, math.exp(filters.weight @ _LOG_NOISE), gain, gain_sd, filters, baseline, age)


def wants_repeat(history: Sequence[Observation], under_way: int = 0) -> bool:
    """Whether to run the incumbent again before the next edit, while so many repeats are running."""
    if len(history) + under_way < OPENING_RUNS:
        return True
    if under_way:
        return False
    if len(history) >= MAX_REPEATS_IN_A_ROW and all(run.kind == "repeat" for run in history[-MAX_REPEATS_IN_A_ROW:]):
        return False
    belief, last = believe(history), history[-1]
    if _is_noise_in_doubt(history, belief.noise) or _is_streak_in_doubt(history):
        return True
    if last.kind == "repeat":
        return abs(last.val_bpb - belief.level) > SURPRISE * belief.noise
    if all(run.kind == "discard" for run in history[-DRY_SPELL:]) or belief.level > highest_credible(history):
        return True
    return all(run.kind != "repeat" for run in history[-REPEAT_EVERY:])


def _is_noise_in_doubt(history: Sequence[Observation], noise: float) -> bool:
    """Large effects can pass for noise, and only repeats tell the two apart."""
    count, spread = spread_of_repeats(history)
    return 0 < count < ENOUGH_REPEATS and noise > DOUBTED_NOISE * spread


def _is_streak_in_doubt(history: Sequence[Observation]) -> bool:
    """A repeat costs a run, so not for a slight one, nor on a machine that was already known to drift."""
    if not (streak := streak_in(history)):
        return False
    before = believe(history[: -len(streak)])
    return statistics.median(streak) < before.level - before.noise and not before.filters.drifting()


def odds_of_gain(belief: Belief, val_bpb: float, least: float) -> tuple[float, float]:
    """The chance that an edit with this score truly lowers the level by more than `least`, and the chance needed.

    That is one half, except on a machine that clearly drifts. There the level is never well known and caution
    costs real gains, so the bar falls with the gain to be expected.
    """
    filters = belief.filters
    miss, spread, likelihood = _explain(_EDIT, val_bpb, filters.level, filters.var + _DRIFT_VAR)
    weight = filters.weight * likelihood
    edits = slice(1, -1)  # in the other rows the edit does nothing
    trust = (_EDIT.effect_var / spread)[edits]
    margin = -least - _EDIT.effect[edits] - trust * miss[edits]
    sds = margin / np.sqrt(_EDIT.effect_var[edits] * (1 - trust))
    chance = (1 + np.tanh(0.85 * sds)) / 2  # the normal distribution function, to within 0.01
    expected_noises = float((weight[edits] * margin).sum() / weight.sum()) / belief.noise
    needed = min(max(0.5 - filters.drifting() * expected_noises, 0.0), 1.0)
    return float((weight[edits] * chance).sum() / weight.sum()), needed


def _follow(runs: Sequence[Observation]) -> _Filters:
    """Filters the last WINDOW runs, starting from the incumbent's last score before them."""
    cut = max(1, len(runs) - WINDOW + 1)
    previous = next(run for run in reversed(runs[:cut]) if run.kind != "discard")
    filters = _Filters(_PRIOR / _PRIOR.sum(), np.full_like(NOISE, previous.val_bpb), _NOISE_VAR)
    for run in runs[cut:]:
        filters, previous = _advance(filters, previous, run), run
    return filters


def _advance(filters: _Filters, previous: Observation, run: Observation) -> _Filters:
    """A Kalman step for each cause of the score, then one mean and variance across the causes."""
    causes, level, var = _EDIT, filters.level, filters.var + _DRIFT_VAR
    if run.kind == "repeat":
        causes, level, var = _REPEAT, level + _REPEAT.effect, var + _REPEAT.effect_var  # a row for each cause
        if previous.kind == "repeat":  # one stray repeat is a fluke; two that agree are the level
            level[-1], var[-1] = previous.val_bpb, _NOISE_VAR
    miss, spread, likelihood = _explain(causes, run.val_bpb, level, var)
    if run.kind == "keep":  # the level becomes the forecast for the edit, however far away that is
        level, var = run.val_bpb - miss, var + causes.effect_var
    evidence = likelihood.sum(axis=0)
    share, trust = likelihood / evidence, var / spread
    levels = level + trust * miss
    mean = (share * levels).sum(axis=0)
    var = (share * (var * (1 - trust) + (levels - mean) ** 2)).sum(axis=0)
    weight = filters.weight * evidence
    return _Filters(weight / weight.sum() + 1e-30, mean, var)  # no guess is ruled out for good


def _explain(causes: _Causes, val_bpb: float, level: Array, var: Array) -> tuple[Array, Array, Array]:
    """For each cause: how far the score is from its forecast, the forecast's variance, and the likelihood."""
    miss = np.clip(val_bpb - level - causes.effect, -10 * WILD, 10 * WILD)  # or every likelihood could be zero
    spread = var + causes.effect_var + causes.noise_var
    exponent = np.maximum(miss * miss / spread * -0.5, -200)  # underflow is slow
    return miss, spread, causes.share * np.exp(exponent) / np.sqrt(spread)
