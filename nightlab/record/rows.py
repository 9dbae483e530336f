"""Reads anyone's results.tsv."""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nightlab.errors import LabError
from nightlab.record.results import COLUMNS, FORMULA_STARTS
from nightlab.text import note, read_text

MAX_FILE_BYTES = 2**28
NAMES = {  # the likeliest first
    "commit": ("commit", "commit_hash", "hash", "sha", "experiment", "run", "id"),
    "val_bpb": ("val_bpb", "bpb", "score"),
    "status": ("status", "kept", "decision"),
    "description": ("description", "notes", "note", "desc", "change", "comment"),
}
STATUSES = {
    **dict.fromkeys(("kept", "yes", "true"), "keep"),
    **dict.fromkeys(("discarded", "no", "false"), "discard"),
    "crashed": "crash",
}
NO_SCORE = ("", "-", "n/a", "#n/a", "na", "none", "null")
LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Row:
    commit: str
    val_bpb: float | None
    status: str
    description: str


def read_rows(path: Path) -> list[Row]:
    """A line that can't be read is reported, and the rest are returned."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LabError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MB, the limit for a results file.")
    lines = re.split(r"\r\n|\n|\r", read_text(path))
    first, separator, header = _find_header(lines)
    column = {key: next((header.index(n) for n in names if n in header), None) for key, names in NAMES.items()}
    rows, problems = [], []
    for number, cells in _records(lines, first, separator):
        if len(cells) == 1:  # typed with spaces
            cells = cells[0].split(maxsplit=len(header) - 1)
        if _names(cells[: len(header)]) == header:  # files joined end to end
            continue
        if column["description"] == len(header) - 1 < len(cells):  # it may hold the separator
            cells[len(header) - 1 :] = [" ".join(cells[len(header) - 1 :]).strip()]
        cell = {key: cells[at] if at is not None and at < len(cells) else None for key, at in column.items()}
        try:
            score = _score(cell["val_bpb"], separator)
        except ValueError as error:
            problems.append(f"{path}, line {number}: {error}")
            continue
        status, description = (cell["status"] or "").lower(), cell["description"] or ""
        if description.startswith(tuple("'" + start for start in FORMULA_STARTS)):
            description = description[1:]
        rows.append(Row(cell["commit"] or "", score, STATUSES.get(status, status), description))
    if problems and not rows:
        raise LabError(f"{path} has no row with a val_bpb that can be read. {problems[0]}")
    for problem in problems:
        note(problem)
    return rows


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The index of the first line of rows, the separator, and the columns' names."""
    for index, line in enumerate(lines[:LINES_ABOVE_HEADER]):
        for separator in "\t;,|":
            names = _names(_cells(line, separator))
            known = [key for key, synonyms in NAMES.items() if set(synonyms) & set(names)]
            if "val_bpb" in known and len(known) > 1:
                return index + 1, separator, names
    sample = "".join(lines[:LINES_ABOVE_HEADER])
    return 0, "\t" if "\t" in sample else max(";,", key=sample.count), list(COLUMNS)


def _records(lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines[first:], first + 1):
        if any(cells := _cells(line, separator)):
            yield number, cells


def _cells(line: str, separator: str) -> list[str]:
    """Each line on its own, so that an agent's stray quote can't swallow the rows after it."""
    try:
        cells = next(csv.reader([line], delimiter=separator, strict=True), [])
    except csv.Error:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _names(cells: list[str]) -> list[str]:
    return [cell.lower().replace(" ", "_").replace("-", "_") for cell in cells]


def _score(cell: str | None, separator: str) -> float | None:
    if cell is None:
        raise ValueError(f"too few columns separated by {separator!r}.")
    if cell.lower() in NO_SCORE:
        return None
    try:
        score = float(cell.replace(",", "."))  # bits per byte never reach the thousands
    except ValueError:
        raise ValueError(f"val_bpb is {cell[:40]!r}, which is not a number.") from None
    return score if 0 < score < math.inf else None
