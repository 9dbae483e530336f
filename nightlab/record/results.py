"""Writes results.tsv: a view of one night of the ledger, in autoresearch's five columns."""

import csv
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from nightlab.files import write_atomically
from nightlab.record.ledger import Run
from nightlab.text import note

COLUMNS = ("commit", "val_bpb", "memory_gb", "status", "description")
FORMULA_STARTS = ("=", "+", "-", "@")


def render(runs: Sequence[Run]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(COLUMNS)
    for run in runs:
        guard = "'" if run.description.startswith(FORMULA_STARTS) else ""  # or a spreadsheet would run it
        score, memory = f"{run.val_bpb or 0:.6f}", f"{run.memory_gb:.1f}"
        writer.writerow([run.commit[:7], score, memory, run.status, guard + run.description])
    return text.getvalue().encode()


def write_results(path: Path, runs: Sequence[Run], archive: Path) -> None:
    """A file that holds any other row, from an earlier night or from a person, is archived first."""
    content = render(runs)
    old = path.read_bytes() if path.exists() else b""
    if set(old.splitlines()) - {b"", *content.splitlines()}:
        archive.mkdir(exist_ok=True)
        copy = archive / f"results-{hashlib.sha256(old).hexdigest()[:8]}.tsv"
        write_atomically(copy, old)
        note(f"results.tsv held rows from outside this night. It is kept as {copy}")
    if old != content:
        write_atomically(path, content)
