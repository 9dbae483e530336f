"""The audit: baseline and best, trained again from nothing and scored on text that the night never saw."""

import math
import secrets
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nightlab.errors import LabError
from nightlab.night.measuring import Measurer
from nightlab.night.opening import incumbent_of
from nightlab.night.repository import Repository
from nightlab.record.ledger import Audit, Run
from nightlab.referee.arena import Arena
from nightlab.text import note

SEEDS, FEWEST_SEEDS = 3, 2
COLD_COMPILE = 90  # seconds, which the night's own runs may never have had to spend


def audit_seconds(runs: Sequence[Run], script: bytes, seeds: int) -> float:
    """An estimate that errs on the long side."""
    kept = [run for run in runs if run.status == "keep"]
    overhead = max(run.total_seconds - run.training_seconds for run in kept)
    overhead = max(overhead, COLD_COMPILE if b".compile" in script else 0)
    return 2 * seeds * (1.05 * max(run.training_seconds for run in kept) + 1.2 * overhead + 0.5)


def audit(runs: Sequence[Run], git: Repository, arena: Arena, seeds: int, deadline: float = math.inf) -> Audit:
    """Uses fewer seeds where another pair of runs would pass the deadline, which is on the monotonic clock."""
    sides = {"baseline": runs[0], "best": incumbent_of(runs)}
    if sides["baseline"].script == sides["best"].script:
        raise LabError(f"Night {runs[0].tag} has kept no change, so there is nothing to audit.")
    scores: dict[str, list[float]] = {name: [] for name in sides}
    began = time.monotonic()
    for pair in range(seeds):
        if pair >= FEWEST_SEEDS and time.monotonic() + 1.1 * (time.monotonic() - began) / pair > deadline:
            break
        for name, run in sides.items():
            scores[name].append(_test_score(name, git.read(run.script), arena))
            note(f"audit: {name} {run.commit[:7]} scores {scores[name][-1]:.6f} on the test split")
    gain, margin = difference(scores["baseline"], scores["best"])
    seconds = time.monotonic() - began
    return Audit(sides["best"].commit, scores["baseline"], scores["best"], gain, margin, runs[-1].gain, seconds)


def _test_score(name: str, script: bytes, arena: Arena) -> float:
    settings = arena.settings.model_copy(update={"seed": secrets.randbits(31)})
    testing = replace(arena, settings=settings, compiled=Path(f"{arena.compiled}-audit"), split="test")
    outcome = Measurer(testing).measure(script, name).require(f"In the audit, the {name} script")
    assert outcome.val_bpb is not None
    return outcome.val_bpb


def difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Between the means of two samples of one size, with half of Student's 95% interval."""
    error = math.sqrt((statistics.variance(first) + statistics.variance(second)) / len(first))
    return statistics.mean(first) - statistics.mean(second), _student_95(2 * len(first) - 2) * error


def _student_95(freedom: int) -> float:
    """By bisection on the closed form that the distribution has for even degrees of freedom."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        terms = (math.comb(2 * k, k) * (math.cos(angle) / 2) ** (2 * k) for k in range(freedom // 2))
        low, high = (angle, high) if math.sin(angle) * sum(terms) < 0.95 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)
