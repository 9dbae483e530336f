"""A night's runs as evidence, and what that evidence adds to a run's record."""

from collections.abc import Sequence
from dataclasses import replace

from nightlab.night.belief import believe
from nightlab.night.observations import Observation, history_of
from nightlab.record.ledger import Run
from nightlab.referee.outcome import Outcome


def history(runs: Sequence[Run], behind: int = 0) -> list[Observation]:
    """That of the incumbent of so many keeps ago."""
    return history_of([_observation(run, run.val_bpb) for run in runs if run.val_bpb is not None], behind)


def with_outcome(run: Run, outcome: Outcome, earlier: Sequence[Run]) -> Run:
    run = replace(run, training_seconds=outcome.training_seconds, total_seconds=outcome.total_seconds)
    if outcome.val_bpb is None:
        return run
    change = outcome.val_bpb - believe(history(earlier, run.behind)).level if earlier else None
    memory_gb = outcome.peak_memory_mb / 1024
    return replace(run, val_bpb=outcome.val_bpb, change=change, memory_gb=memory_gb, has_compiled=outcome.has_compiled)


def with_belief(run: Run, earlier: Sequence[Run]) -> Run:
    belief = believe(history([*earlier, run]))
    return replace(run, **{name: getattr(belief, name) for name in ("level", "level_sd", "noise", "gain", "gain_sd")})


def _observation(run: Run, val_bpb: float) -> Observation:
    """To the filter, the baseline is the incumbent's first repeat, and an overtaken edit one that was not kept."""
    if not run.parent:
        return Observation(val_bpb, "repeat", run.behind)
    return Observation(val_bpb, "keep" if run.status == "keep" else "discard", run.behind)
