"""A worker referees one script at a time, on a device of its own."""

import shutil
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from nightlab.corpus.store import HeldOut
from nightlab.errors import LabError
from nightlab.record.live import Training
from nightlab.referee.arena import Arena
from nightlab.referee.judge import Keeper, judge
from nightlab.referee.match import Match
from nightlab.referee.outcome import Outcome

FULL_DISK = 50 * 2**20  # bytes free
LOG_KEPT, POINTS_KEPT = 2**14, 200  # characters from each end; points of the curve


@dataclass(frozen=True, eq=False)
class Job:
    script: bytes
    description: str
    seed: int | None
    split: HeldOut = "val"
    keeper: Keeper | None = None  # called from the worker's thread
    proven: bytes | None = None  # a script that has scored, to check a worker with
    cancelled: threading.Event = field(default_factory=threading.Event)


class Lost(Exception):
    """The worker is gone, and its job is another's to run."""

    def __init__(self, reason: str, *, in_a_run: bool = False) -> None:
        super().__init__(reason)
        self.in_a_run = in_a_run


class Worker(Protocol):
    name: str

    def judge(self, job: Job) -> Outcome:
        """Raises Lost."""

    def training(self) -> Training | None:
        """For another thread to show."""


class LocalWorker:
    name = ""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._current: tuple[str, Match] | None = None

    def judge(self, job: Job) -> Outcome:
        def follow(match: Match) -> None:
            self._current = job.description, match

        arena, cache = self._arena, self._arena.settings.cache
        if job.split == "test":
            arena = replace(arena, compiled=Path(f"{arena.compiled}-audit"), split="test")
        try:
            outcome = judge(job.script, arena, job.seed, follow, job.keeper, job.cancelled)
        finally:
            self._current = None
        if outcome.status != "ok" and shutil.disk_usage(cache).free < FULL_DISK:
            raise LabError(f"The disk that holds {cache} is full. Make room, and the same command resumes.")
        return _for_the_record(outcome)

    def training(self) -> Training | None:
        if (current := self._current) is None:
            return None
        description, match = current
        stage = "scoring" if match.clock.stopped else "training" if match.clock.started else "starting"
        return Training(description, stage, match.clock.training_seconds, match.clock.budget, _thinned(match.curve))


def _for_the_record(outcome: Outcome) -> Outcome:
    """Small enough to keep by the thousand."""
    log = outcome.log
    if len(log) > 2 * LOG_KEPT:
        log = f"{log[:LOG_KEPT]}\n[...]\n{log[-LOG_KEPT:]}"
    return replace(outcome, log=log, curve=_thinned(outcome.curve))


def _thinned(curve: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return curve[:: -(len(curve) // POINTS_KEPT + 1)][::-1]
