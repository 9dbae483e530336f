"""Runs one script in a fresh folder, and says how it did."""

import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nightlab.device import take_turn
from nightlab.files import remove_tree
from nightlab.lab import Lab
from nightlab.process import Child
from nightlab.referee.arena import Arena
from nightlab.referee.compile_cache import CompileCache
from nightlab.referee.kernels import fetch_kernels
from nightlab.referee.match import Match
from nightlab.referee.monitor import Monitor
from nightlab.referee.outcome import Foul, Outcome, Status
from nightlab.referee.sandbox.launch import confining
from nightlab.referee.sandbox.policy import run_environment, run_policy
from nightlab.referee.wire import CHANNEL_VARIABLE, Channel
from nightlab.template import TEMPLATE
from nightlab.text import last_lines, one_line


def judge(script: bytes, arena: Arena, seed: int | None = None, on_start: Callable[[Match], object] = id) -> Outcome:
    """`on_start` is handed the match, to follow it from another thread."""
    rules = arena.rules(seed)
    with ExitStack() as stack:
        stack.callback(take_turn(arena.device).release)
        cache = stack.enter_context(CompileCache(arena.compiled))
        folder = stack.enter_context(_fresh_folder(Path(f"{cache.folder}.run")))
        (folder / "train.py").write_bytes(script)
        shutil.copy(TEMPLATE / "prepare.py", folder)
        launcher, env = _surroundings(script, arena, folder, cache)
        ours, theirs = map(stack.enter_context, socket.socketpair())
        match = Match(Channel(ours), arena, rules, cache.seal)
        on_start(match)
        env[CHANNEL_VARIABLE] = str(theirs.fileno())
        command = [*launcher, sys.executable, "-u", "train.py"]
        run = stack.enter_context(Child(command, folder, env, pass_fds=[theirs.fileno()]))
        theirs.close()
        monitor = stack.enter_context(Monitor(run, match.clock, [folder, cache.folder], arena.settings))
        status, reason = _supervise(match, run)
    if monitor.excess:
        status, reason = "crash", monitor.excess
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
        val_bytes=score.bytes if score else 0,
        peak_memory_mb=match.gpu_memory_mb if arena.device.kind == "cuda" else run.peak_memory_mb,
        seed=rules.seed,
        lost_seconds=max(monitor.lost_seconds, monitor.paused_seconds if status == "timeout" else 0),
        protections=arena.protections,
        curve=match.curve,
        log=run.log.text(),
    )


@contextmanager
def _fresh_folder(folder: Path) -> Iterator[Path]:
    """Always the same one, so that what a killed supervisor leaves is removed by the next."""
    remove_tree(folder)
    folder.mkdir()
    try:
        yield folder
    finally:
        remove_tree(folder)


def _surroundings(script: bytes, arena: Arena, folder: Path, cache: CompileCache) -> tuple[list[str], dict[str, str]]:
    """The words that go before the run's command, and its environment."""
    ours = arena.environment | cache.environment
    if arena.settings.sandbox == "off":
        return [], {**os.environ, **ours}
    kernels, uses_cuda = arena.settings.cache / "kernels", arena.device.kind == "cuda"
    if uses_cuda:
        fetch_kernels(script, kernels)
    lab = Lab.around(Path.cwd())  # it may lie in a system folder, such as /usr/src/app
    hidden = [*arena.private, *([lab.root] if lab.script.exists() else [])]
    policy = run_policy([arena.corpus.public, kernels], [folder, cache.folder], hidden, uses_cuda)
    offline = {"KERNELS_CACHE": str(kernels), "HF_HUB_OFFLINE": "1"}
    return confining(policy), run_environment(os.environ, folder) | ours | offline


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
