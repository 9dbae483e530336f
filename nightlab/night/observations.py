"""A night's scores, and what the incumbent's own runs among them show without any model."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, takewhile
from typing import Literal

from nightlab.errors import LabError

WINDOW = 128  # runs remembered: effects shrink as a night goes on, and the cost of a call stays flat
CREDIBLE = 20  # spreads of the repeats, above the incumbent's worst run
STREAK = 5  # discards in a row below the incumbent's own runs
SHORT_STREAK, FAR = 2, 3  # so few will do, if each is this many spreads of the repeats below them


@dataclass(frozen=True)
class Observation:
    """A run that finished. A repeat is the incumbent on a fresh seed, the night's first baseline included."""

    val_bpb: float
    kind: Literal["repeat", "keep", "discard"]
    behind: int = 0  # the keeps that came while it ran. A keep is behind none

    def __post_init__(self) -> None:
        check_score(self.val_bpb)


def check_score(val_bpb: float) -> None:
    if not math.isfinite(val_bpb):
        raise LabError(f"A score must be a finite number, not {val_bpb}.")


def history_of(finished: Sequence[Observation], behind: int = 0) -> list[Observation]:
    """The history of the incumbent of so many keeps ago, from runs in the order in which they finished.

    A late run is evidence on its own parent, so it is moved before the keep that replaced that parent.
    """
    reigns: list[list[Observation]] = [[]]
    for run in finished:
        if run.kind == "keep":
            reigns.append([])
        reigns[-1 - run.behind].append(run)
    return list(chain(*reigns[: len(reigns) - behind]))


def spread_of_repeats(history: Sequence[Observation]) -> tuple[int, float]:
    """How many it rests on, and the spread."""
    own = (run for run in history[-WINDOW:] if run.kind != "discard")
    gaps = [after.val_bpb - before.val_bpb for before, after in pairwise(own) if after.kind == "repeat"]
    return len(gaps), max(math.hypot(*gaps) / math.sqrt(2 * len(gaps) or 1), 1e-5)


def highest_credible(history: Sequence[Observation]) -> float:
    """Bad edits that score alike look like a machine that has slowed. Only the incumbent's own runs can show that."""
    count, spread = spread_of_repeats(history)
    return max(_own_scores(history)) + CREDIBLE * spread if count > 1 else math.inf


def streak_in(history: Sequence[Observation]) -> list[float]:
    """The latest discards, if enough in a row beat the incumbent's own runs. They look like a lower level."""
    if any(run.kind != "discard" for run in history[-SHORT_STREAK:]):
        return []
    own = statistics.fmean(_own_scores(history[-WINDOW:]) or [-math.inf])
    lower = [
        run.val_bpb for run in takewhile(lambda run: run.kind == "discard" and run.val_bpb < own, reversed(history))
    ]
    if SHORT_STREAK <= len(lower) < STREAK:
        count, spread = spread_of_repeats(history)
        return lower if count > 1 and max(lower) < own - FAR * spread else []
    return lower if len(lower) >= STREAK else []


def without_streaks(history: Sequence[Observation]) -> tuple[Observation, ...]:
    """Once a repeat has scored above most of a streak, its edits were good ones, and say nothing of the level."""
    runs: list[Observation] = []
    for run in history:
        if run.kind == "repeat" and runs and (streak := streak_in(runs)) and run.val_bpb > statistics.median(streak):
            del runs[-len(streak) :]
        runs.append(run)
    return tuple(runs)


def _own_scores(history: Sequence[Observation]) -> list[float]:
    own = [run for run in history if run.kind != "discard"]
    since = max((index for index, run in enumerate(own) if run.kind == "keep"), default=0)
    return [run.val_bpb for run in own[since:]]
