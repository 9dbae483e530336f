"""What an agent is told of a night, and what it is not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightlab.agents.agent import Brief, LastRun, Repair, Trial
from nightlab.agents.workshop import Workshop
from nightlab.decoding import read_text
from nightlab.errors import LabError
from nightlab.night.night import Night
from nightlab.record.ledger import Run
from nightlab.referee.sandbox.launch import hiding

MAX_NOTES, MAX_NOTE_BYTES = 100, 2**20


def brief_of(night: Night, crashed: Run | None = None, under_way: Sequence[str] = ()) -> Brief:
    arena, runs = night.arena, list(night.runs)
    trials = [
        Trial(r.description, r.status, r.verdict, r.val_bpb, r.script, r.parent, r.change, r.proposer, r.memo)
        for r in (*night.earlier_runs, *runs)
        if r.status in ("keep", "discard", "crash")
    ]
    return Brief(
        program=night.program,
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
        under_way=under_way,
        repair=_repair(night, crashed) if crashed else None,
    )


def workshop_of(night: Night) -> Workshop:
    """Without the held-out text and the test scores, in the copy or on disk."""
    private = [*night.arena.private, night.git.folder]

    def files() -> list[Path]:
        return [file for file in night.git.files() if not any(map(file.resolve().is_relative_to, private))]

    return Workshop(night.lab.root, files, lambda: hiding(private) if night.arena.protections else [])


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
