"""Reads anyone's results.tsv."""

import csv
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightlab.decoding import read_text
from nightlab.errors import LabError
from nightlab.record.results import COLUMNS, FORMULA_STARTS
from nightlab.text import note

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
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|avg|mean|median|min(imum)?|max(imum)?|count|units?):?", re.I)
GUARDED_FORMULAS = tuple("'" + start for start in FORMULA_STARTS)
LINES_ABOVE_HEADER, MAX_LINES_IN_A_ROW = 20, 100


@dataclass(frozen=True)
class Row:
    commit: str
    val_bpb: float | None
    status: str
    description: str


class Layout:
    """Where one file has its columns."""

    def __init__(self, separator: str, header: list[str]) -> None:
        self.separator, self.header = separator, header
        self._columns = [next((header.index(n) for n in names if n in header), None) for names in NAMES.values()]

    def row(self, cells: list[str]) -> Row:
        """Raises ValueError, with the reason, for cells that are not a run."""
        last = len(self.header) - 1
        if self._columns[-1] == last < len(cells) - 1:  # the description may hold the separator
            cells = [*cells[:last], " ".join(cells[last:]).strip()]
        commit, score, status, description = [
            None if at is None or at >= len(cells) else cells[at] for at in self._columns
        ]
        if score is None:
            raise ValueError(f"too few columns separated by {self.separator!r}.")
        commit, description, val_bpb = commit or "", description or "", _score(score)
        if not status or SUMMARY.fullmatch(status):
            is_named = commit.strip("-") or description or (status is None and val_bpb)
            if not is_named or any(map(SUMMARY.fullmatch, cells)):
                raise ValueError("it holds totals or units, not a run.")
        if description.startswith(GUARDED_FORMULAS):
            description = description[1:]
        status = (status or "").lower().rstrip(".")
        return Row(commit, val_bpb, STATUSES.get(status, status), description)

    def records(self, lines: list[str], at: int) -> Iterator[tuple[int, list[str]]]:
        """The cells of each record from the index `at` on, with the number of its first line."""
        while at < len(lines):
            cells, length = self._spanning(lines, at) or (self._split(lines[at]), 1)
            if any(cells) and not self._is_header(cells):
                yield at + 1, cells
            at += length

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined end to end repeat it."""
        return len(cells[0]) == len(self.header[0]) and _names(cells[: len(self.header)]) == self.header

    def _split(self, line: str) -> list[str]:
        cells = _cells(line, self.separator)
        return cells[0].split(maxsplit=len(self.header) - 1) if len(cells) == 1 else cells  # typed with spaces

    def _spanning(self, lines: list[str], at: int) -> tuple[list[str], int] | None:
        """A record with line breaks in a quoted cell, and its count of lines. A stray quote must swallow no row."""
        if '"' not in lines[at]:
            return None
        following = (line + "\n" for line in lines[at : at + MAX_LINES_IN_A_ROW])
        reader = csv.reader(following, delimiter=self.separator, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        if reader.line_num == 1 or any(self._holds_a_row(cell) for cell in cells if "\n" in cell):
            return None
        return [cell.strip() for cell in cells], reader.line_num

    def _holds_a_row(self, cell: str) -> bool:
        if cell.count(self.separator) >= len(self.header) - 1:
            return True
        for line in cell.split("\n")[1:]:
            with suppress(ValueError):
                row = self.row(self._split(line))
                if row.status in STATUSES.values() or (row.val_bpb and self.separator in line):
                    return True
        return False


def read_rows(path: Path) -> list[Row]:
    """A line that can't be read is reported, and the rest are returned."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LabError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MB, the limit for a results file.")
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    first, layout = _find_header(lines)
    rows, problems = [], []
    for number, cells in layout.records(lines, first):
        try:
            rows.append(layout.row(cells))
        except ValueError as error:
            problems.append(f"{path}, line {number}: {error}")
    if problems and not rows:
        raise LabError(f"{path} has no row with a val_bpb that can be read. {problems[0]}")
    if problems:
        note("\n".join(problems))
    return rows


def _find_header(lines: list[str]) -> tuple[int, Layout]:
    """With the index of the first line of rows."""
    for index, line in enumerate(lines[:LINES_ABOVE_HEADER]):
        for separator in "\t;,|":
            names = _names(_cells(line, separator))
            known = [key for key, synonyms in NAMES.items() if set(synonyms) & set(names)]
            if "val_bpb" in known and len(known) > 1:
                return index + 1, Layout(separator, names)
    sample = "".join(lines[:LINES_ABOVE_HEADER])
    return 0, Layout("\t" if "\t" in sample else max(";,", key=sample.count), list(COLUMNS))


def _cells(line: str, separator: str) -> list[str]:
    cells = line.split(separator)
    if '"' in line:
        with suppress(csv.Error):  # a stray quote is part of the text
            cells = next(csv.reader([line], delimiter=separator, strict=True))
    return [cell.strip() for cell in cells]


def _names(cells: list[str]) -> list[str]:
    return [cell.lower().replace(" ", "_").replace("-", "_") for cell in cells]


def _score(cell: str) -> float | None:
    if cell.lower() in NO_SCORE:
        return None
    try:
        score = float(cell.replace(",", "."))  # bits per byte never reach the thousands
    except ValueError:
        raise ValueError(f"val_bpb is {cell[:40]!r}, which is not a number.") from None
    return score if 0 < score < math.inf else None
