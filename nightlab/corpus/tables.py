"""The text column of JSONL, CSV and parquet files."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Any, BinaryIO, TextIO

from nightlab.errors import LabError
from nightlab.text import one_line

MAX_CELL_CHARS = 20_000_000  # also for a line of JSONL or CSV
HEADER_LINES = 50  # a CSV's header, or a JSONL's first text, lies within these
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is just text
BATCH_BYTES = 8_000_000


class NoTextColumn(LabError):
    def __init__(self, path: Path, column: str, names: Iterable[str]) -> None:
        self.finding = f"{path} has no column named `{column}`. It has: {one_line(', '.join(names))}."
        super().__init__(f"{self.finding} Name one in `text_column`.")


def parquet_cells(content: BinaryIO, path: Path, column: str) -> Iterator[str]:
    for text in parquet_values(content, path, column, cast_to="large_string"):
        if len(text) > MAX_CELL_CHARS:
            raise LabError(f"{path} has a cell of over {MAX_CELL_CHARS:,} characters.")
        yield text


def parquet_values(
    content: BinaryIO, path: Path, column: str, cast_to: str | None = None, dice: Random | None = None
) -> Iterator[Any]:
    """The cells that aren't empty, read only as they are asked for. `dice` shuffles the groups of rows."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False) as parquet:
            name = _choose(parquet.schema_arrow.names, column, path)
            if name is None:
                raise NoTextColumn(path, column, parquet.schema_arrow.names)
            order = range(parquet.num_row_groups)
            for index in dice.sample(order, len(order)) if dice else order:
                group = parquet.metadata.row_group(index)
                rows = max(1, min(1024, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
                for batch in parquet.iter_batches(rows, [index], [name], use_threads=False):
                    cells = batch.column(0).cast(cast_to) if cast_to else batch.column(0)
                    yield from filter(None, cells.to_pylist())
    except pyarrow.ArrowException as error:
        raise LabError(f"Can't read text from {path}: {error}") from None


def jsonl_cells(text: TextIO, path: Path, column: str) -> Iterator[str]:
    parse = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False).decode
    others: dict[str, None] = {}  # the first names seen, for the message
    is_found = False
    for number, line in enumerate(_lines(text, path), 1):
        if line.isspace():
            continue
        try:
            row = parse(line)
        except json.JSONDecodeError as error:
            raise LabError(f"{path}, line {number} is not JSON: {error.msg} at character {error.pos + 1}.") from None
        except RecursionError:
            raise LabError(f"{path}, line {number} is nested too deeply.") from None
        if isinstance(row, dict):
            name = column if column in row else _choose(row, column, path)
            if name is None:
                others = others or dict.fromkeys(row)
                if not is_found and number >= HEADER_LINES and others:
                    break
                continue
            row = row[name]
        if not isinstance(row, str | None):
            raise LabError(f"{path}, line {number}: `{column}` must be a string, and is {one_line(repr(row), 60)}.")
        is_found = True
        if row:
            yield row
    if others and not is_found:
        raise NoTextColumn(path, column, others)


def is_jsonl(text: TextIO, column: str) -> bool:
    """Whether a file named .json has a record on each line, as many data sets do."""
    try:
        row = json.loads(text.readline(MAX_CELL_CHARS))
    except (json.JSONDecodeError, RecursionError):
        row = None
    text.seek(0)
    return isinstance(row, dict) and _plain(column) in map(_plain, row)


def csv_cells(text: TextIO, path: Path, column: str) -> Iterator[str]:
    csv.field_size_limit(MAX_CELL_CHARS)
    lines = _lines(text, path)
    head = list(itertools.islice(lines, HEADER_LINES))
    if not "".join(head).strip():
        return
    start, separator = _find_header(head, path, column)
    is_padded = separator + " " in head[start]
    rows = csv.reader(
        itertools.chain(head[start:], lines), delimiter=separator, skipinitialspace=is_padded, strict=True
    )
    number = start + 1  # of the line on which the next row begins
    try:
        header = next(rows)
        at = header.index(_choose(header, column, path) or "")
        number += 1
        for row in rows:
            if len(row) > len(header) and _filled(row[len(header) :]):
                raise csv.Error(f"the row has {len(row)} cells and the header {len(header)}")
            if len(row) > at and row != header:  # joined files repeat their header
                yield row[at]
            number = start + rows.line_num + 1
    except csv.Error as error:
        raise LabError(
            f"{path}, line {number}: {error}. A cell that holds a separator, a line end or a quote must be in "
            "double quotes, with its own quotes doubled."
        ) from None


def _find_header(head: list[str], path: Path, column: str) -> tuple[int, str]:
    """The header's line and separator. Only narrower rows, such as a title, may stand above it."""
    tables = {
        each: [next(csv.reader([line], delimiter=each, skipinitialspace=True)) for line in head] for each in SEPARATORS
    }
    is_outside_quotes = [
        count % 2 == 0 for count in itertools.accumulate((line.count('"') for line in head), initial=0)
    ]
    found = [  # the first that looks like one, since a row of data may hold the column's name too
        (is_outside_quotes[index], _filled(row) > 1, -index, _filled(row), len(row), separator)
        for separator, rows in tables.items()
        for index, row in enumerate(rows)
        if _plain(column) in map(_plain, row) and all(_filled(above) < max(2, _filled(row)) for above in rows[:index])
    ]
    if not found:
        raise NoTextColumn(path, column, max((row for rows in tables.values() for row in rows[:5]), key=_names_in))
    _, _, index, _, width, separator = max(found)
    return -index, separator if width > 1 else NO_SEPARATOR


def _names_in(row: list[str]) -> int:
    return sum(cell.strip().isidentifier() for cell in row)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _choose(names: Iterable[str], column: str, path: Path) -> str | None:
    matches = [name for name in names if _plain(name) == _plain(column)]
    if len(matches) > 1 and matches.count(column) != 1:
        raise LabError(f"{path} has more than one column named `{column}`. Rename the others.")
    return column if column in matches else next(iter(matches), None)


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    for number in itertools.count(1):
        line = text.readline(MAX_CELL_CHARS + 1)
        if len(line) > MAX_CELL_CHARS:
            raise LabError(f"{path}, line {number} is longer than {MAX_CELL_CHARS:,} characters.")
        if not line:
            return
        yield line
