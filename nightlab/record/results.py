"""Writes results.tsv: a view of one night of the ledger, in autoresearch's five columns."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from nightlab.files import write_atomically
from nightlab.record.ledger import Run, experiments
from nightlab.text import note

COLUMNS = ("commit", "val_bpb", "memory_gb", "status", "description")
FORMULA_STARTS = ("=", "+", "-", "@")


def render(runs: Sequence[Run]) -> bytes:
    rows = [
        (run.commit[:7], f"{run.val_bpb or 0:.6f}", f"{run.memory_gb:.1f}", run.status, _as_text(run.description))
        for run in runs
    ]
    return "".join("\t".join(row) + "\n" for row in (COLUMNS, *rows)).encode()


def _as_text(line: str) -> str:
    """Unchanged, for readers that split at tabs, unless a spreadsheet would see a formula or an open quote."""
    if line.startswith('"'):
        return '"' + line.replace('"', '""') + '"'
    return "'" + line if line.startswith(FORMULA_STARTS) else line


def write_results(path: Path, runs: Sequence[Run], archive: Path) -> None:
    """A file that holds any other row, from an earlier night or from a person, is archived first."""
    content = render(experiments(runs))
    old = path.read_bytes() if path.exists() else b""
    repaired = {run.repairs for run in runs}  # their rows have given way to the repairs'
    ours = content + render([run for run in runs if run.id in repaired])
    if set(old.splitlines()) - {b"", *ours.splitlines()}:
        archive.mkdir(exist_ok=True)
        copy = archive / f"results-{hashlib.sha256(old).hexdigest()[:8]}.tsv"
        write_atomically(copy, old)
        note(f"results.tsv held rows from outside this night. It is kept as {copy}")
    if old != content:
        write_atomically(path, content)
