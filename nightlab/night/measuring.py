"""Referees a script until the machine has let it run in peace."""

import shutil
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from nightlab.errors import LabError
from nightlab.record.live import Training
from nightlab.referee.arena import Arena
from nightlab.referee.judge import Keeper, judge
from nightlab.referee.match import Match
from nightlab.referee.outcome import Outcome
from nightlab.text import note

RERUNS = 2
TOLERATED_SHARE, TOLERATED_SECONDS = 0.05, 0.5  # of training, lost beyond what is usual on this machine
FULL_DISK = 50 * 2**20  # bytes free
LOG_KEPT, POINTS_KEPT = 2**14, 200  # characters from each end; points of the curve


class Measurer:
    def __init__(self, arena: Arena, first_run: int = 0) -> None:
        self._arena, self._count = arena, first_run
        self._shares_lost = deque([0.0, 0.0], maxlen=5)  # a machine that is always busy soon becomes the usual
        self._current: tuple[str, Match] | None = None

    def measure(
        self,
        script: bytes,
        description: str,
        set_aside: Callable[[Outcome, str], None] = lambda _, why: note(why),
        keeper: Keeper | None = None,
    ) -> Outcome:
        for _ in range(RERUNS):
            usual = statistics.median_high(self._shares_lost)
            outcome = self._judge(script, description, keeper)
            if outcome.lost_seconds <= max(TOLERATED_SECONDS, (usual + TOLERATED_SHARE) * outcome.training_seconds):
                return outcome
            why = f"A pause or another program took {outcome.lost_seconds:.1f} s from it, so it runs again."
            set_aside(outcome, why)
        return self._judge(script, description, keeper)

    def training(self) -> Training | None:
        """For another thread to show."""
        if (current := self._current) is None:
            return None
        description, match = current
        stage = "scoring" if match.clock.stopped else "training" if match.clock.started else "starting"
        return Training(description, stage, match.clock.training_seconds, match.clock.budget, _thinned(match.curve))

    def _judge(self, script: bytes, description: str, keeper: Keeper | None) -> Outcome:
        def follow(match: Match) -> None:
            self._current = description, match

        settings, self._count = self._arena.settings, self._count + 1
        seed = None if settings.seed is None else (settings.seed + self._count - 1) % 2**32
        try:
            outcome = judge(script, self._arena, seed, follow, keeper)
        finally:
            self._current = None
        if outcome.status != "ok" and shutil.disk_usage(settings.cache).free < FULL_DISK:
            raise LabError(f"The disk that holds {settings.cache} is full. Make room, and the same command resumes.")
        if outcome.training_seconds:
            self._shares_lost.append(min(1, outcome.lost_seconds / outcome.training_seconds))
        return outcome


def for_the_record(outcome: Outcome) -> Outcome:
    """Small enough to keep by the thousand."""
    log = outcome.log
    if len(log) > 2 * LOG_KEPT:
        log = f"{log[:LOG_KEPT]}\n[...]\n{log[-LOG_KEPT:]}"
    return replace(outcome, log=log, curve=_thinned(outcome.curve))


def _thinned(curve: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return curve[:: -(len(curve) // POINTS_KEPT + 1)][::-1]
