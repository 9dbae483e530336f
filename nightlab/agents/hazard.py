"""Guesses which knob caused each crash, and from that how likely a setting is to finish."""

import numpy as np

from nightlab.agents.forecast import Array, Flags, Rungs

CHANCE = 0.02  # the weight of a cause that is no single knob's: a combination, or bad luck
NEIGHBOURHOOD = 0.25  # how far around its setting such a crash casts doubt
CERTAINTY = 0.98  # nothing is ruled out, since a crash may have been the machine's


class Hazard:
    """A knob is suspect as far as it lies from any value that has finished, and more so if it fits other crashes."""

    def __init__(self, crashes: Array, survivors: Array, ladders: Array, is_ordered: Flags) -> None:
        self._crashes, self._ladders = crashes, ladders
        offsets = survivors[:, None] - crashes  # (survivor, crash, knob)
        self._below = np.where(offsets <= 0, -offsets, np.inf).min(0)
        self._above = np.where(offsets >= 0, offsets, np.inf).min(0)
        self._is_ordered = is_ordered
        blame = np.minimum(self._below, self._above) * 3 ** (self._likeness(crashes).sum(0) - 1)
        total = blame.sum(1) + CHANCE
        self._risks, self._unexplained = self._likeness(ladders) * blame / total[:, None], CHANCE / total

    def survival(self, rungs: Rungs) -> Array:
        knobs = np.arange(rungs.shape[1])
        distances = np.square(self._ladders[rungs, knobs][:, None] - self._crashes).sum(2)
        risks = self._risks[rungs, :, knobs].sum(1) + self._unexplained * np.exp(-distances / NEIGHBOURHOOD**2)
        return np.asarray((1 - CERTAINTY * risks).prod(1))

    def _likeness(self, settings: Array) -> Array:
        """(setting, crash, knob): 1 at the crash's value, falling to 0 at the nearest that has finished, if any has."""
        offsets = settings[:, None] - self._crashes
        room = np.maximum(np.where(offsets < 0, self._below, self._above), 1e-9)
        return np.asarray(np.where(self._is_ordered, np.maximum(0, 1 - abs(offsets) / room), offsets == 0))
