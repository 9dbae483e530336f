"""What a running night is doing this second, as a file for `watch` to read."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from nightlab.lab import Lab


@dataclass(frozen=True)
class Training:
    description: str
    stage: str  # starting, training or scoring
    seconds: float
    budget: float
    curve: list[tuple[float, float]]


@dataclass(frozen=True)
class Live:
    tag: str
    workers: dict[str, Training | None]  # by name, which is empty for a night's only device
    agent: str


class Broadcast:
    def __init__(self, lab: Lab, tag: str, workers: Callable[[], dict[str, Training | None]]) -> None:
        self._lab, self._tag, self._workers, self._written = lab, tag, workers, -math.inf

    def update(self, agent: str) -> None:
        """Not synced, since it is rewritten in a second. A full disk is left for the loop to meet and report."""
        if time.monotonic() - self._written < 0.25:
            return
        self._written, workers = time.monotonic(), self._workers()
        if len(workers) > 1:  # `watch` then draws no curves
            workers = {name: run and replace(run, curve=run.curve[-1:]) for name, run in workers.items()}
        with contextlib.suppress(OSError):
            partial = self._lab.live.with_suffix(".partial")
            partial.write_text(json.dumps(Live(self._tag, workers, agent), default=vars))
            partial.replace(self._lab.live)


def read_live(lab: Lab) -> Live | None:
    """None until the lab's holder has written one."""
    try:
        found = json.loads(lab.live.read_text())
    except FileNotFoundError:
        return None
    return Live(found["tag"], {name: run and Training(**run) for name, run in found["workers"].items()}, found["agent"])
