"""The `search` agent: it models how the score depends on the knobs, and tries the most promising setting."""

import shutil
import threading
from collections.abc import Mapping

import numpy as np
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from nightlab.agents.agent import Brief, Call, Finished, Proposal
from nightlab.agents.history import Reader
from nightlab.agents.knobs import Value, read_knobs, write_knobs
from nightlab.agents.moves import Move, Moves
from nightlab.agents.ranges import Range, read_ranges
from nightlab.errors import LabError
from nightlab.text import note, one_line

BUILT_IN = ("claude", "codex")
BY_COMMAND = ("gemini", "opencode", "aider")
NOTHING_TO_TUNE = "`search` has nothing to tune: no knob of train.py is in program.md's `search` block."
MOST_GUESSES = 5


class SearchAgent:
    name = "search"

    def __init__(self, seed: int | None) -> None:
        self._lock = threading.Lock()
        self._pools = ThreadpoolController()  # numpy's threads would fight a training run for the cores
        self._random = np.random.default_rng(seed)
        self._reader = Reader()
        self._valid_program = self._complaint = ""

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        ranges = read_ranges(program, device, read_knobs(script, device))
        if not ranges:
            raise LabError(NOTHING_TO_TUNE)
        self._valid_program = program
        installed = [f"{name} (--agent {name})" for name in BUILT_IN if shutil.which(name)]
        installed += [f"{name} (--agent 'cmd:{name} ...')" for name in BY_COMMAND if shutil.which(name)]
        others = f"Coding agents installed here: {', '.join(installed)}." if installed else ""
        return (
            f"It writes no code and spends no money: it tunes {', '.join(ranges)}, "
            f"within the ranges in program.md. {others or 'No coding agent is installed.'}"
        )

    def propose(self, brief: Brief, call: Call) -> Proposal:
        with self._lock, self._pools.limit(limits=1, user_api="blas"):
            current, moves = self._study(brief)
            if (move := moves.best(self._random)) is None:
                raise Finished("`search` has tried every setting within the ranges in program.md.")
            changes = _changes(current, move)
        return Proposal(write_knobs(brief.script, brief.device, changes), _describe(current, changes))

    def guesses(self, brief: Brief) -> list[str]:
        """Its own next move, then the best moves of one knob. Asking changes none of its proposals."""
        try:
            with self._lock, self._pools.limit(limits=1, user_api="blas"):
                current, moves = self._study(brief)
                found = [moves.best(np.random.default_rng(0)), *moves.singles()]
        except Finished:
            return []
        except Exception as error:  # whatever went wrong, the coding agent can do without
            note(f"`search` has no guesses: {error}")
            return []
        distinct = {move.setting: move for move in found if move}
        return [
            f"{_describe(current, _changes(current, move))} (val_bpb {-move.gain:+.4f} ± {move.doubt:.4f})"
            for move in list(distinct.values())[:MOST_GUESSES]
        ]

    def _study(self, brief: Brief) -> tuple[dict[str, Value], Moves]:
        knobs = read_knobs(brief.script, brief.device)
        ranges = self._ranges(brief, knobs)
        if not ranges:
            raise Finished(NOTHING_TO_TUNE)
        current = {name: knobs[name] for name in ranges}
        return current, Moves(ranges, self._reader.read(brief, current), brief.noise)

    def _ranges(self, brief: Brief, knobs: Mapping[str, Value]) -> dict[str, Range]:
        """A slip in a running night's brief must not end the night."""
        try:
            if not (ranges := read_ranges(brief.program, brief.device, knobs)) and self._valid_program:
                raise LabError(NOTHING_TO_TUNE)
        except LabError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                note(f"{error} Going on with the earlier ranges, if any.")
            try:
                return read_ranges(self._valid_program, brief.device, knobs)
            except LabError:  # it was the script that changed, and they no longer fit it
                raise Finished(str(error)) from None
        self._valid_program, self._complaint = brief.program if ranges else "", ""
        return ranges


def _changes(current: Mapping[str, Value], move: Move) -> dict[str, Value]:
    return {name: value for name, value in zip(current, move.setting, strict=True) if value != current[name]}


def _describe(current: Mapping[str, Value], changes: Mapping[str, Value]) -> str:
    return one_line(", ".join(f"{name} {current[name]} -> {new}" for name, new in changes.items()))
