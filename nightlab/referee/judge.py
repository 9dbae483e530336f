"""Runs one script in a fresh folder, and says how it did."""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nightlab.process import Child
from nightlab.referee.arena import Arena
from nightlab.referee.checkpoint import WEIGHTS
from nightlab.referee.launching import launch
from nightlab.referee.match import Match
from nightlab.referee.monitor import Monitor
from nightlab.referee.outcome import Foul, Outcome, Status
from nightlab.text import last_lines, note, one_line


@dataclass(frozen=True)
class Keeper:
    """Weights can be gigabytes, so a run saves them only once its score is known to be wanted."""

    wants: Callable[[float], bool]
    take: Callable[[Path], object]


def judge(
    script: bytes,
    arena: Arena,
    seed: int | None = None,
    on_start: Callable[[Match], object] = id,
    keeper: Keeper | None = None,
    cancelled: threading.Event | None = None,
) -> Outcome:
    """`on_start` is handed the match, to follow it from another thread. That can end it through `cancelled`."""
    rules = arena.rules(seed)
    with launch(script, arena) as launched:
        run, folders = launched.process, [launched.folder, launched.cache.folder]
        match = Match(launched.channel, arena, rules, launched.cache.seal, keeper.wants if keeper else lambda _: False)
        on_start(match)
        with Monitor(run, match.clock, folders, arena.settings, cancelled) as monitor:
            status, reason = _supervise(match, run)
        weights = launched.folder / WEIGHTS
        if keeper and match.is_wanted and status == "ok" and weights.is_file() and not weights.is_symlink():
            keeper.take(weights)
    if monitor.excess and not match.score:
        status, reason = "crash", monitor.excess
    elif monitor.excess:
        note(f"A run was ended after its score, so its model may be missing. {monitor.excess}")
    score = match.score if status == "ok" else None
    return Outcome(
        status,
        val_bpb=score.bpb if score else None,
        reason=one_line(reason, 500),
        training_seconds=match.clock.training_seconds,
        total_seconds=time.monotonic() - match.clock.launched,
        startup_seconds=match.clock.startup_seconds,
        scoring_seconds=match.scoring_seconds,
        probe_seconds=score.probe_seconds if score else 0.0,
        script_seconds=run.seconds,
        tokens=match.tokens,
        warm_up_tokens=match.warm_up_tokens,
        val_bytes=score.bytes if score else 0,
        peak_memory_mb=match.gpu_memory_mb if arena.device.kind == "cuda" else run.peak_memory_mb,
        has_compiled=match.has_compiled,
        seed=rules.seed,
        lost_seconds=max(monitor.lost_seconds, monitor.paused_seconds if status == "timeout" else 0),
        protections=arena.protections,
        curve=match.curve,
        log=run.log.text(),
    )


def _supervise(match: Match, run: Child) -> tuple[Status, str]:
    """A score outlasts a hang or a signal: saving may pass a cap, and torch aborts if a thread is in it at the exit."""
    try:
        match.play()
        exit_status = run.wait(match.seconds_left)
    except Foul as foul:
        return "invalid", str(foul)
    except TimeoutError:
        if not match.score:
            return "timeout", match.lateness()
        note("A run did not end after its score, so it was ended. It may have a thread that is no daemon.")
        return "ok", ""
    if exit_status - 128 in signal.valid_signals():
        hint = ", which usually means that memory ran out" if exit_status - 128 == signal.SIGKILL else ""
        return ("ok", "") if match.score else ("crash", f"It was ended by signal {exit_status - 128}{hint}.")
    if exit_status:
        return "crash", _cause(run.log.text()) or f"It exited with status {exit_status}."
    if match.score is None:
        return "invalid", "It ended without being scored. Call prepare.evaluate_bpb once, after training."
    return "ok", ""


def _cause(log: str) -> str:
    """The line that names the last exception, which torch follows with pages of advice. Else the last line."""
    _, has_traceback, rest = log.rpartition("Traceback (most recent call last):\n")
    unindented = (line for line in rest.splitlines() if has_traceback and line[:1].strip())
    return next(unindented, last_lines(log, 1))
