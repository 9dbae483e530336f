"""Looks among the settings that the ranges allow for those most worth a run."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nightlab.agents.forecast import Array, Forecast, Rungs
from nightlab.agents.hazard import Hazard
from nightlab.agents.history import History, Setting
from nightlab.agents.ranges import STEPS, Range

ROUNDS, BROOD, PARENTS = 7, 150, 5
PRICE = 0.02  # the share of a move's worth that each changed knob must earn: it keeps idle knobs still
# A knob that is not a float is a size or a switch, and moving it usually costs a recompilation. Such a move keeps
# this share of its worth: little until the rates have had their first runs.
RESIZING_AT_FIRST, RESIZING, FIRST_RUNS = 0.01, 0.8, 8
LEAST_NOISE = 1e-4  # even with a fixed seed, a score is this rough in its knobs

# The mean of max(0, z + a standard normal), tabulated because numpy has no erf.
Z = np.linspace(-8, 8, 321)
IMPROVEMENT = np.array([z * math.erfc(-z / 2**0.5) / 2 + math.exp(-z * z / 2) / math.sqrt(math.tau) for z in Z])


class Move(NamedTuple):
    setting: Setting
    gain: float  # how far below the incumbent it is expected to score
    doubt: float  # the standard deviation of that


class Moves:
    """Each knob has a ladder of values across its range, so that a setting is one rung for each knob."""

    def __init__(self, ranges: Mapping[str, Range], history: History, noise: float) -> None:
        self._ranges, self._tried = list(ranges.values()), history.tried
        self._noise = max(LEAST_NOISE, noise)
        (self._incumbent,) = self._positions([history.incumbent])
        self._is_size = np.array([not isinstance(value, float) for value in history.incumbent])
        self._resizing = RESIZING_AT_FIRST if len(history.tried) < FIRST_RUNS else RESIZING
        self._start = np.rint(self._incumbent.clip(0, 1) * STEPS).astype(np.int64)
        self._values = [list(each.ladder) for each in self._ranges]
        for values, rung, value in zip(self._values, self._start, history.incumbent, strict=True):
            values[rung] = value
        self._ladders = self._positions(list(zip(*self._values, strict=True)))
        is_ordered = np.array([each.is_ordered for each in self._ranges])
        seen = self._positions([run.setting for run in history.runs])
        self._forecast = Forecast(history.runs, seen, self._ladders, self._start, is_ordered, self._noise)
        crashes, survivors = self._positions(history.crashes), self._positions(history.survivors)
        self._hazard = Hazard(crashes, survivors, self._ladders, is_ordered)

    def best(self, random: np.random.Generator) -> Move | None:
        """Breeds settings from the incumbent, with ever smaller changes. None if every setting has been tried."""
        rungs, worth = self._start[None], np.zeros(1)
        for age in range(ROUNDS):
            fittest = rungs[np.argsort(-worth)[:PARENTS]]
            brood = self._varied(random.choice(fittest, BROOD), 0.3 * 0.8**age, random)
            rungs, worth = np.vstack([rungs, brood]), np.append(worth, self._worth(brood))
        # Lazily, and so in no more steps than there are trials.
        distinct = [list({value: rung for rung, value in enumerate(values)}.values()) for values in self._values]
        return self._first_untried(itertools.chain(rungs[np.argsort(-worth)], itertools.product(*distinct)))

    def singles(self) -> list[Move]:
        """Each knob's best move on its own, if that is expected to help. The largest gain comes first."""
        found = []
        for knob in range(len(self._start)):
            rungs = np.tile(self._start, (STEPS + 1, 1))
            rungs[:, knob] = range(STEPS + 1)
            gain, survival = self._forecast.gain(rungs)[0], self._hazard.survival(rungs)
            order = np.argsort(-gain * survival)
            found.append(self._first_untried(rungs[order][((gain > 0) & (survival > 0.5))[order]]))
        return sorted(filter(None, found), key=lambda move: -move.gain)

    def _varied(self, rungs: Rungs, spread: float, random: np.random.Generator) -> Rungs:
        """About two knobs of each setting are nudged, put back, or thrown anywhere."""
        nudged = rungs + np.rint(random.normal(0, spread * STEPS, rungs.shape)).astype(np.int64)
        ways = [nudged.clip(0, STEPS), self._start, random.integers(0, STEPS + 1, rungs.shape)]
        varied = np.choose(random.choice(3, rungs.shape, p=[0.6, 0.2, 0.2]), ways)
        return np.where(random.random(rungs.shape) < 2 / rungs.shape[1], varied, rungs)

    def _worth(self, rungs: Rungs) -> Array:
        """The expected improvement on the incumbent, beyond the margin that a keep needs."""
        gain, doubt = self._forecast.gain(rungs)
        gain -= self._noise
        improvement = np.maximum(gain, doubt * np.interp(gain / doubt, Z, IMPROVEMENT))
        changed = self._ladders[rungs, np.arange(rungs.shape[1])] != self._incumbent
        price = (1 - PRICE) ** changed.sum(1) * self._resizing ** (changed & self._is_size).any(1)
        return np.asarray(improvement * self._hazard.survival(rungs) * price)

    def _first_untried(self, candidates: Iterable[Iterable[int]]) -> Move | None:
        for rungs in candidates:
            setting = tuple(values[rung] for values, rung in zip(self._values, rungs, strict=True))
            if setting not in self._tried:
                (gain,), (doubt,) = self._forecast.gain(np.array([rungs]))
                return Move(setting, gain, doubt)
        return None

    def _positions(self, settings: Sequence[Setting]) -> Array:
        rows = [[each.position(value) for each, value in zip(self._ranges, row, strict=True)] for row in settings]
        return np.array(rows).reshape(len(settings), len(self._ranges))
