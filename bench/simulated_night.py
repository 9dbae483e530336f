"""Simulated nights, in which each edit's true effect is known."""

import heapq
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nightlab.errors import LabError
from nightlab.night.belief import believe, wants_repeat
from nightlab.night.observations import Observation, history_of
from nightlab.night.verdict import decide
from nightlab.record.rows import read_rows


@dataclass(frozen=True)
class World:
    effects: Sequence[float]
    noise: float
    runs: int = 100
    edits: float = math.inf  # ends the night early
    slow_share: float = 0.0  # of runs, 5 to 30 noises worse
    lucky_share: float = 0.0  # of runs, 3 to 6 noises better
    drift: float = 0.0  # the sd of each run's step in a random walk, in bpb


class Night(NamedTuple):
    gain: float
    false_keeps: float  # of edits that were no better
    bias: float  # the reported best minus the truth
    repeats: float


def read_effects(path: Path) -> list[float]:
    """Each row's score minus the incumbent's at the time."""
    effects, incumbent = [], None
    for row in read_rows(path):
        if not row.val_bpb or row.status == "crash":
            continue
        if incumbent is not None:
            effects.append(row.val_bpb - incumbent)
        if incumbent is None or row.status == "keep":
            incumbent = row.val_bpb
    if not effects:
        raise LabError(f"{path} has fewer than two scores.")
    return effects


def simulate(world: World, seed: int, *, greedy: bool) -> Night:
    """For one seed, both rules meet the same edits with the same luck, and the same drift."""
    edit_dice, repeat_dice, drift_dice = (random.Random(3 * seed + stream) for stream in range(3))
    history: list[Observation] = []
    kept: list[float] = []
    truth, best, edits = 1.0, math.inf, 0
    while len(history) < world.runs and edits < world.edits:
        truth += drift_dice.gauss(0, world.drift)
        if not history or (not greedy and wants_repeat(history)):
            best = truth + _luck(world, repeat_dice)
            history.append(Observation(best, "repeat"))
            continue
        edits += 1
        effect = edit_dice.choice(world.effects)
        score = truth + effect + _luck(world, edit_dice)
        is_kept = score < best if greedy else decide(history, score, 0, 0.0).status == "keep"
        history.append(Observation(score, "keep" if is_kept else "discard"))
        if is_kept:
            kept.append(effect)
            truth, best = truth + effect, score
    reported = best if greedy else believe(history).level
    return Night(-sum(kept), sum(effect >= 0 for effect in kept), reported - truth, len(history) - edits)


class Running(NamedTuple):
    ends: float
    score: float
    effect: float | None  # None for a repeat
    keeps: int  # that had been made when it began


def keeps_in_time(world: World, seed: int, workers: int, clash_share: float = 0.0) -> list[tuple[float, float]]:
    """The time and the true gain of each keep, with the loop's rules for many workers. A run takes about 1.

    The night lasts `world.runs` of those. Of the overtaken winners, `clash_share` can't be merged and are lost.
    """
    dice, edit_dice = random.Random(2 * seed), random.Random(2 * seed + 1)
    finished: list[Observation] = []
    running: list[Running] = []
    overtaken: list[float] = []
    keeps: list[tuple[float, float]] = []
    now, truth = 0.0, 1.0
    while True:
        while len(running) < workers:
            if wants_repeat(history_of(finished), sum(run.effect is None for run in running)):
                effect = None
            elif finished:
                effect = overtaken.pop(0) if overtaken else edit_dice.choice(world.effects)
            else:
                break
            score = truth + (effect or 0) + _luck(world, dice)
            heapq.heappush(running, Running(now + dice.uniform(0.97, 1.03), score, effect, len(keeps)))
        now, score, effect, keeps_then = heapq.heappop(running)
        if now > world.runs:
            return keeps
        behind = len(keeps) - keeps_then
        if effect is None:
            finished.append(Observation(score, "repeat", behind))
            continue
        has_won = decide(history_of(finished, behind), score, 0, 0.0).status == "keep"
        finished.append(Observation(score, "keep" if has_won and not behind else "discard", behind))
        if has_won and not behind:
            keeps.append((now, -effect))
            truth += effect
        elif has_won and dice.random() >= clash_share:
            overtaken.append(effect)


def _luck(world: World, dice: random.Random) -> float:
    roll = dice.random()
    if roll < world.slow_share:
        return world.noise * dice.uniform(5, 30)
    if roll > 1 - world.lucky_share:
        return world.noise * -dice.uniform(3, 6)
    return dice.gauss(0, world.noise)
