"""Races train.py against another script under the referee, alternating, over several seeds."""

import math
import os
from pathlib import Path

import typer

from bench.common import ROOT, bpb, measure, report, speed
from nightlab.errors import reporting_errors
from nightlab.referee.arena import Arena, open_arena
from nightlab.referee.outcome import Outcome
from nightlab.settings import load_settings

SPEED_UP = {"cpu": 10, "mps": 10, "cuda": 4}
LOADER_ALONE = b"""
import torch, prepare
tokenizer = prepare.Tokenizer.from_directory()
prepare.start_clock()
loader = prepare.make_dataloader(tokenizer, 8, prepare.MAX_SEQ_LEN, "train")
while prepare.elapsed() < prepare.TIME_BUDGET:
    next(loader)
prepare.evaluate_bpb(lambda x: torch.zeros(*x.shape, tokenizer.get_vocab_size(), device=x.device), tokenizer, 2)
"""


def time_to_reach(goal: float, scores: dict[float, float]) -> float:
    """From val_bpb at several budgets: interpolated in log time, and never extrapolated."""
    reached = min((budget for budget, score in scores.items() if score <= goal), default=math.inf)
    missed = max((budget for budget in scores if budget < reached), default=None)
    if missed is None or reached == math.inf:
        return reached
    return float(missed * (reached / missed) ** ((scores[missed] - goal) / (scores[missed] - scores[reached])))


def sprint(script: bytes, arena: Arena, goal: float, seed: int) -> dict[float, Outcome]:
    """Runs at the target's budget, then halves or doubles it until two runs lie either side of the goal."""
    full = arena.settings.budget
    budget, runs = full / SPEED_UP[arena.device.kind], {}
    while full / 100 <= budget <= full and budget not in runs:
        runs[budget] = measure("train.py", script, arena, budget, seed)
        budget *= 0.5 if bpb(runs[budget]) <= goal else 2
    return runs


def race(rival: Path, data: str | None = None, budget: float | None = None, seeds: int = 3) -> None:
    """Exits with 1 if a target is missed. The targets are those of a CPU at 300 s."""
    arena = open_arena(load_settings(ROOT, data=data, budget=budget))
    script, full = (ROOT / "train.py").read_bytes(), arena.settings.budget
    theirs, ours, sprints, speed_ups = [], [], [], []
    for seed in range(1, seeds + 1):
        os.environ["REF_SEED"] = str(seed)  # the reference recipe seeds its own weights
        theirs.append(measure(f"rival {rival.name}", rival.read_bytes(), arena, full, seed))
        short = sprint(script, arena, bpb(theirs[-1]), seed)
        ours.append(measure("train.py", script, arena, full, seed))
        sprints.append(next(iter(short.values())))
        scores = {budget: bpb(run) for budget, run in (short | {full: ours[-1]}).items()}
        speed_ups.append(full / time_to_reach(bpb(theirs[-1]), scores))
    loader = measure("the loader alone", LOADER_ALONE, arena, 2, 1)

    print()
    gains = [100 * (1 - bpb(one) / bpb(other)) for one, other in zip(ours, theirs, strict=True)]
    warm = ours[1:] or ours  # the first run may have had to compile
    met = [
        report("rival's val_bpb", [bpb(run) for run in theirs]),
        report("train.py's val_bpb", [bpb(run) for run in ours]),
        report(f"train.py's val_bpb at 1/{SPEED_UP[arena.device.kind]} of the time", [bpb(run) for run in sprints]),
        report("times sooner to the rival's val_bpb", speed_ups, least=SPEED_UP[arena.device.kind]),
        report("val_bpb below the rival's, %", gains, least=12),
        report("peak memory, GB", [run.peak_memory_mb * 2**20 / 1e9 for run in ours], most=4),
        report("launch to first timed step, s", [run.startup_seconds for run in warm], most=12),
        report("scoring, s", [run.scoring_seconds for run in ours], most=10),
        report("loader's share of a step, %", [100 * speed(run) / speed(loader) for run in sprints], most=1),
    ]
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    with reporting_errors():
        typer.run(race)
