"""Runs one script in a fresh folder, and says how it did."""

import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from nightlab.device import take_turn
from nightlab.process import Child
from nightlab.referee.arena import Arena
from nightlab.referee.match import Match
from nightlab.referee.outcome import Foul, Outcome, Status
from nightlab.referee.wire import CHANNEL_VARIABLE, Channel
from nightlab.template import TEMPLATE
from nightlab.text import last_lines, one_line


def judge(script: bytes, arena: Arena, seed: int | None = None) -> Outcome:
    rules = arena.rules(seed)
    turn = take_turn(arena.device)
    ours, theirs = socket.socketpair()
    try:
        with ours, theirs, tempfile.TemporaryDirectory(prefix="nightlab-run-") as name:
            folder = Path(name)
            (folder / "train.py").write_bytes(script)
            shutil.copy(TEMPLATE / "prepare.py", folder)
            match = Match(Channel(ours), arena, rules)
            env = {**os.environ, **arena.environment, CHANNEL_VARIABLE: str(theirs.fileno())}
            command = [sys.executable, "-u", "train.py"]
            with Child(command, folder, env, pass_fds=[theirs.fileno()]) as run:
                theirs.close()
                status, reason = _supervise(match, run)
    finally:
        turn.release()
    score = match.score if status == "ok" else None
    return Outcome(
        status,
        val_bpb=score.bpb if score else None,
        reason=one_line(reason, 500),
        training_seconds=match.clock.training_seconds,
        total_seconds=time.monotonic() - match.clock.launched,
        startup_seconds=match.clock.startup_seconds,
        scoring_seconds=match.scoring_seconds,
        tokens=match.tokens,
        val_bytes=score.bytes if score else 0,
        peak_memory_mb=match.gpu_memory_mb if arena.device.kind == "cuda" else run.peak_memory_mb,
        seed=rules.seed,
        curve=match.curve,
        log=run.log.text(),
    )


def _supervise(match: Match, run: Child) -> tuple[Status, str]:
    try:
        match.play()
        exit_status = run.wait(match.seconds_left)
    except Foul as foul:
        return "invalid", str(foul)
    except TimeoutError:
        return "timeout", match.lateness()
    if exit_status - 128 in signal.valid_signals():
        hint = ", which usually means that memory ran out" if exit_status - 128 == signal.SIGKILL else ""
        return "crash", f"It was ended by signal {exit_status - 128}{hint}."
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
