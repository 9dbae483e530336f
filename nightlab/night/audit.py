"""The audit: baseline and best, trained again from nothing and scored on text that the night never saw."""

import math
import secrets
import statistics
import time
from collections.abc import Sequence

from nightlab.errors import LabError
from nightlab.night.opening import incumbent_of
from nightlab.night.repository import Repository
from nightlab.record.ledger import Audit, Run
from nightlab.record.live import Broadcast
from nightlab.referee.outcome import Outcome
from nightlab.text import note
from nightlab.workers.crew import Crew
from nightlab.workers.worker import Job

SEEDS, FEWEST_SEEDS = 3, 2
COLD_COMPILE = 90  # seconds, which the night's own runs may never have had to spend
AUDITING = "none: the audit is running"


def audit_seconds(runs: Sequence[Run], seeds: int, workers: int) -> float:
    """An estimate that errs on the long side."""
    kept = [run for run in runs if run.status == "keep"]
    overhead = max(max(run.total_seconds - run.training_seconds, COLD_COMPILE * run.has_compiled) for run in kept)
    rounds = math.ceil(2 * seeds / max(1, workers))
    return rounds * (1.05 * max(run.training_seconds for run in kept) + 1.2 * overhead + 0.5)


def time_for_audit(runs: Sequence[Run], workers: int, whole_night: float) -> float:
    """A short night has a smaller one, and none if it would be most of the night."""
    if whole_night == math.inf:
        return 0
    usual, least = (audit_seconds(runs, seeds, workers) for seeds in (SEEDS, FEWEST_SEEDS))
    return usual if usual <= whole_night / 4 else least if least <= 0.7 * whole_night else 0


def audit(
    runs: Sequence[Run], git: Repository, crew: Crew, broadcast: Broadcast, seeds: int, deadline: float = math.inf
) -> Audit:
    """Uses fewer seeds where another pair of runs would pass the deadline, which is a Unix time."""
    sides = {"baseline": runs[0], "best": incumbent_of(runs)}
    if sides["baseline"].script == sides["best"].script:
        raise LabError(f"Night {runs[0].tag} has kept no change, so there is nothing to audit.")
    scores: dict[str, list[float]] = {name: [] for name in sides}
    to_start, started, longest, began = [*sides] * seeds, 0, 0.0, time.time()
    with crew.cancelling():
        while sum(map(len, scores.values())) < len(to_start) and time.time() < deadline:
            if crew.idle and started < len(to_start):
                is_optional = started % 2 == 0 and started >= 2 * FEWEST_SEEDS
                if is_optional and time.time() + 1.1 * longest * (1 if crew.size > 1 else 2) > deadline:
                    del to_start[started:]
                    continue
                name, started = to_start[started], started + 1
                crew.start(Job(git.read(sides[name].script), name, secrets.randbits(31), "test"))
                continue
            broadcast.update(AUDITING)
            if result := crew.wait(min(1, deadline - time.time())):
                name, longest = result.job.description, max(longest, result.outcome.total_seconds)
                note(result.disturbance or _take_score(name, sides[name], result.outcome, scores[name]))
    if (pairs := min(map(len, scores.values()))) < FEWEST_SEEDS:
        raise LabError("The audit did not fit in the hours.")
    scores = {name: each[:pairs] for name, each in scores.items()}
    gain, margin = difference(scores["baseline"], scores["best"])
    seconds = time.time() - began
    return Audit(sides["best"].commit, scores["baseline"], scores["best"], gain, margin, runs[-1].gain, seconds)


def _take_score(name: str, run: Run, outcome: Outcome, scores: list[float]) -> str:
    score = outcome.require(f"In the audit, the {name} script").val_bpb
    assert score is not None
    scores.append(score)
    return f"audit: {name} {run.commit[:7]} scores {score:.6f} on the test split"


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
