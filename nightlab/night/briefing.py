"""What an agent is told of a night, and what it is not."""

from collections.abc import Sequence
from pathlib import Path

from nightlab.agents.agent import Brief, LastRun, Repair, Trial
from nightlab.agents.workshop import Workshop
from nightlab.decoding import read_text
from nightlab.errors import LabError
from nightlab.night.night import Night
from nightlab.record.ledger import Run
from nightlab.referee.sandbox.launch import hiding

MAX_NOTES, MAX_NOTE_BYTES = 100, 2**20


def steering_marks(night: Night) -> object:
    """Changes with the brief, the notes and the hints, and is quick enough to ask for every second."""
    files = [file for file in (night.lab.program, *_note_files(night)) if file.exists()]
    return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files], night.ledger.hints(night.tag)


def read_program(night: Night) -> str:
    return read_text(night.lab.program) if night.lab.program.exists() else ""


def brief_of(night: Night, crashed: Run | None = None, under_way: Sequence[str] = ()) -> Brief:
    arena, runs = night.arena, list(night.runs)
    trials = [
        Trial(r.description, r.status, r.verdict, r.val_bpb, r.script, r.parent, r.change, r.proposer, r.memo)
        for r in (*night.earlier_runs, *runs)
        if r.status in ("keep", "discard", "crash")
    ]
    return Brief(
        program=read_program(night),
        script=night.script,
        level=runs[-1].level,
        noise=runs[-1].noise,
        device=arena.device.kind,
        conditions=f"Device {arena.device}, context {arena.context}, budget {arena.settings.budget:g} s",
        trials=trials,
        read_script=night.git.read,
        notes=_read_notes(night),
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


def _note_files(night: Night) -> list[Path]:
    found = (file for file in night.lab.notes.rglob("*") if file.is_file() and not file.name.startswith("."))
    return sorted(file for file in found if file.stat().st_size <= MAX_NOTE_BYTES)[:MAX_NOTES]


def _read_notes(night: Night) -> dict[str, str]:
    notes = {}
    for file in _note_files(night):
        try:
            notes[str(file.relative_to(night.lab.notes))] = read_text(file)
        except (LabError, OSError):  # a picture or a PDF
            continue
    return notes


def _last_run(night: Night, run: Run) -> LastRun:
    outcome = night.ledger.outcome(run)
    speed = outcome["tokens"] / run.training_seconds if run.training_seconds else 0.0
    return LastRun(run.description, outcome["curve"], speed, run.memory_gb)


def _repair(night: Night, run: Run) -> Repair:
    return Repair(night.git.read(run.script), run.description, run.verdict, night.ledger.outcome(run).get("log", ""))
