"""A file's bytes as text, whatever its encoding, line ends and compression."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from nightlab.errors import LabError

SAMPLE_BYTES = 2**16
MAX_NUL_SHARE = 0.01  # exports leave a stray NUL in text
GZIP_MAGIC = b"\x1f\x8b"
ENCODINGS = ("utf_8", "utf_32", "utf_16", "cp1252")  # the first that fits is taken; 32 and 16 need a byte-order mark


@contextmanager
def unzipped(path: Path) -> Iterator[tuple[BinaryIO, BinaryIO]]:
    """The file's content, and the file itself, whose position tells how far reading has come."""
    try:
        with path.open("rb") as file:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(GZIP_MAGIC) else file, file
    except UnicodeError as error:
        raise LabError(f"{path} is damaged, or mixes encodings. Save it as UTF-8. ({error})") from None
    except (OSError, EOFError, zlib.error) as error:
        raise LabError(f"Can't read {path}: {error}") from None


def encoding_of(path: Path) -> str | None:
    """None for a binary file."""
    from charset_normalizer import from_bytes

    with unzipped(path) as (content, _):
        head = sample = content.read(SAMPLE_BYTES)
        while sample.isascii() and b"\0" not in head and (more := content.read(SAMPLE_BYTES)):
            sample = more  # ASCII fits every encoding, so it tells nothing
        sample += content.read(SAMPLE_BYTES)
        cuts = 4 if content.read(1) else 1  # of four ends in a row, one lies between characters
    fitting = {
        match.encoding
        for cut in range(cuts)
        # With no threshold, it lists whatever decodes, and odd text is never held against UTF-8.
        for match in from_bytes(
            sample[: len(sample) - cut],
            cp_isolation=list(ENCODINGS),
            threshold=math.inf,
            preemptive_behaviour=False,
            steps=1,
            chunk_size=16,
        )
    }
    encoding = next((each for each in ENCODINGS if each in fitting), None)
    start = head.decode(encoding, "ignore") if encoding else ""
    return encoding if start.count("\0") <= MAX_NUL_SHARE * len(start) else None


def as_text(content: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """Without a byte-order mark, and with every line end as a line feed."""
    return io.TextIOWrapper(content, "utf_8_sig" if encoding == "utf_8" else encoding)


def read_text(path: Path) -> str:
    """A whole file that a person saved."""
    if path.is_fifo():  # finding the encoding would drain it
        raise LabError(f"{path} is a pipe. Save its text in a file, and name that.")
    if (encoding := encoding_of(path)) is None:
        raise LabError(f"{path} is not text in an encoding that nightlab reads. Save it as UTF-8.")
    with unzipped(path) as (content, _):
        return as_text(content, encoding).read()
