"""What the benchmarks share: refereed runs, and figures beside their targets."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nightlab.referee.arena import Arena
from nightlab.referee.judge import judge
from nightlab.referee.outcome import Outcome

ROOT = Path(__file__).parent.parent


def measure(name: str, script: bytes, arena: Arena, budget: float, seed: int) -> Outcome:
    run = judge(script, replace(arena, settings=arena.settings.model_copy(update={"budget": budget})), seed)
    run.require(name)
    print(
        f"{name:<24} seed {seed}  {budget:5.1f} s  val_bpb {run.val_bpb:.4f}  {speed(run):>9,.0f} tokens/s  "
        f"start-up {run.startup_seconds:4.1f} s  scoring {run.scoring_seconds:4.1f} s  {run.peak_memory_mb:,.0f} MB",
        flush=True,
    )
    return run


def bpb(run: Outcome) -> float:
    assert run.val_bpb is not None
    return run.val_bpb


def speed(run: Outcome) -> float:
    """Without the tokens drawn before the clock."""
    return (run.tokens - run.warm_up_tokens) / max(run.training_seconds, 1e-9)


def report(name: str, values: Sequence[float], *, least: float | None = None, most: float | None = None) -> bool:
    """Prints the mean and the range, and says whether the mean meets its target."""
    mean = statistics.mean(values)
    is_met = (least is None or mean >= least) and (most is None or mean <= most)
    target = f"at least {least:g}" if least is not None else f"at most {most:g}" if most is not None else ""
    verdict = f"  {target}: {'met' if is_met else 'MISSED'}" if target else ""
    print(f"{name:<46}{mean:9.4g}  ({min(values):.4g} to {max(values):.4g}){verdict}")
    return is_met
