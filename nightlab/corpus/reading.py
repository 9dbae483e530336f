"""The documents in a user's files."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from nightlab.corpus.cutting import cut_into_documents
from nightlab.corpus.finding import PARQUET, Finder, TextFile, suffix_of
from nightlab.corpus.progress import progress
from nightlab.corpus.tables import NoTextColumn, csv_cells, is_jsonl, jsonl_cells, parquet_cells
from nightlab.decoding import as_text, unzipped
from nightlab.errors import LabError
from nightlab.text import note

BLOCK_CHARS = 2**18


def own_documents(finder: Finder, column: str) -> Iterator[str]:
    """Ends by saying what was read and what was skipped."""
    encodings: Counter[str] = Counter()
    without_column: list[tuple[int, str]] = []
    read_bytes = 0
    with progress("Reading", sum(size for size, *_ in finder.stamps.values())) as advance:
        for file in finder.text_files():
            size, shown, pending = finder.stamps[str(file.path)][0], 0, 0
            try:
                with unzipped(file.path) as (content, raw):
                    for document in _documents(content, file, column):
                        yield document
                        if (pending := pending + len(document)) > BLOCK_CHARS:
                            advance(raw.tell() - shown)
                            shown, pending = raw.tell(), 0
                encodings[file.encoding] += 1
                read_bytes += size
            except NoTextColumn as error:
                without_column.append((size, str(error)))
            advance(size - shown)
    # A table of figures beside the text is no mistake. Where such tables are most of the data, the column is.
    if sum(size for size, _ in without_column) > read_bytes:
        raise LabError(max(without_column)[1])
    skipped = finder.skipped + Counter({"without the text column": len(without_column)})
    if not encodings:
        raise LabError(
            f"{finder.root} holds no text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark. "
            + _summary(encodings, skipped)
        )
    note(_summary(encodings, skipped))
    if without_column:
        note(max(without_column)[1])


def _documents(content: BinaryIO, file: TextFile, column: str) -> Iterator[str]:
    suffix = suffix_of(file.path)
    if file.encoding == PARQUET:
        cells = parquet_cells(content, file.path, column)
    else:
        text = as_text(content, file.encoding)
        if suffix in (".jsonl", ".ndjson") or (suffix == ".json" and is_jsonl(text, column)):
            cells = jsonl_cells(text, file.path, column)
        elif suffix in (".csv", ".tsv"):
            cells = csv_cells(text, file.path, column)
        else:
            yield from cut_into_documents(iter(partial(text.read, BLOCK_CHARS), ""))
            return
    for cell in cells:
        yield from cut_into_documents([cell.replace("\r\n", "\n").replace("\r", "\n")])


def _summary(encodings: Counter[str], skipped: Counter[str]) -> str:
    summary = f"Read {encodings.total():,} file{'' if encodings.total() == 1 else 's'}"
    if encodings["cp1252"]:
        summary += f" ({encodings['cp1252']:,} not in UTF-8, and taken for Windows-1252)"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
    return f"{summary}. Skipped: {reasons}." if skipped else f"{summary}."
