"""What an agent is told of a night, and what it is not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightlab.agents.agent import Brief, LastRun, Repair, Trial
from nightlab.agents.workshop import Workshop
from nightlab.decoding import read_text
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.night import Night
from nightlab.record.ledger import ROWS, Run
from nightlab.referee.sandbox.launch import hiding

MAX_NOTES, MAX_NOTE_BYTES = 100, 2**20


class Program:
    """program.md. Finding its encoding is slow, so it is decoded only when its bytes change."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._content, self._text = lab, b"", lab.read_program()

    def read(self) -> str:
        """As it stands now, unless an editor is half-way through saving it."""
        with suppress(LabError, OSError):
            if (content := self._lab.program.read_bytes()) != self._content:
                self._content = content
                self._text = self._lab.read_program() or self._text
        return self._text


def brief_of(night: Night, program: str, crashed: Run | None = None, queued: Sequence[str] = ()) -> Brief:
    """`queued` describes the agent's edits that have not started."""
    arena, runs = night.arena, list(night.runs)
    trials = [
        Trial(r.description, r.status, r.verdict, r.val_bpb, r.script, r.parent, r.change, r.proposer, r.memo)
        for r in (*night.earlier_runs, *runs)
        if r.status in (*ROWS, "overtaken")
    ]
    return Brief(
        program=program,
        script=night.script,
        level=runs[-1].level,
        noise=runs[-1].noise,
        device=arena.device.kind,
        conditions=f"Device {arena.device}, context {arena.context}, budget {arena.settings.budget:g} s",
        trials=trials,
        read_script=night.git.read,
        notes=_read_notes(night.lab.notes),
        hints=night.ledger.hints(night.tag),
        last_run=_last_run(night, next(run for run in reversed(runs) if run.val_bpb is not None)),
        under_way=[*(edit.description for edit in night.under_way), *queued],
        pending=[each.run.script for each in night.running.values() if each.edit],
        repair=_repair(night, crashed) if crashed else None,
    )


def workshop_of(night: Night) -> Workshop:
    """Without the held-out text and the test scores, in the copy or on disk."""
    private = [*night.arena.private, night.git.folder]

    def hidden() -> list[Path]:
        return [*private, *night.crew.private.copy()]  # a worker may have joined since the last call

    def files() -> list[Path]:
        return [file for file in night.git.files() if not any(map(file.resolve().is_relative_to, hidden()))]

    return Workshop(night.lab.root, files, lambda: hiding(hidden()) if night.arena.protections else [])


def _read_notes(folder: Path) -> dict[str, str]:
    """Without what editors keep in hidden folders, or what is not text."""
    notes: dict[str, str] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            with suppress(LabError, OSError):
                if len(notes) < MAX_NOTES and file.is_file() and file.stat().st_size <= MAX_NOTE_BYTES:
                    notes[str(file.relative_to(folder))] = read_text(file)
    return notes


def _last_run(night: Night, run: Run) -> LastRun:
    outcome = night.ledger.outcome(run)
    speed = outcome["tokens"] / run.training_seconds if run.training_seconds else 0.0
    return LastRun(run.description, outcome["curve"], speed, run.memory_gb)


def _repair(night: Night, run: Run) -> Repair:
    return Repair(night.git.read(run.script), run.description, run.verdict, night.ledger.outcome(run).get("log", ""))
