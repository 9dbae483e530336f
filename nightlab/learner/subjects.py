"""The subjects under the paths that a user gives, copied to one nameless file so that memory stays small."""

import io
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nightlab.corpus.finding import PARQUET, Finder, TextFile
from nightlab.corpus.progress import progress
from nightlab.corpus.tables import NoTextColumn, parquet_cells
from nightlab.decoding import unzipped
from nightlab.errors import LabError
from nightlab.learner.passages import ENTRY, Passages, cut, key_of
from nightlab.learner.store import is_learners
from nightlab.text import note, one_line

MAX_SUBJECTS = 1000
BLOCK = 2**20


def gather(
    paths: Sequence[Path], cache: Path, column: str = "text", is_each_file_a_subject: bool = False
) -> dict[str, Passages]:
    files, skipped = _files_by_subject(paths, cache, is_each_file_a_subject)
    entries: dict[str, bytearray] = defaultdict(bytearray)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache) as copy, progress("Opening", sum(map(len, files.values()))) as advance:
        for subject, file in ((name, each) for name in files for each in files[name]):
            try:
                with unzipped(file.path) as (content, _):
                    for blocks in _texts(content, file, column):
                        for index, passage in enumerate(cut(blocks)):
                            entry = key_of(passage), copy.tell(), copy.write(passage), index == 0
                            entries[subject] += np.array(entry, ENTRY).tobytes()
            except NoTextColumn:
                skipped["without the text column"] += 1
            advance(1)
        reasons = ", ".join(f"{number:,} {reason}" for reason, number in sorted(skipped.items()) if number)
        if not entries:
            raise LabError(f"There is no text in {', '.join(map(str, paths))}. Skipped: {reasons or 'nothing'}.")
        if reasons:
            note(f"Skipped: {reasons}.")
        copy.flush()
        data = np.asarray(np.memmap(copy, np.uint8, "r"))
    return {subject: Passages(np.frombuffer(entries[subject], ENTRY), data) for subject in sorted(entries)}


def _files_by_subject(
    paths: Sequence[Path], cache: Path, is_each_file_a_subject: bool
) -> tuple[dict[str, list[TextFile]], Counter[str]]:
    """A subject is named after its folder, or after a file that is given on its own. Namesakes are one subject."""
    files: dict[str, list[TextFile]] = defaultdict(list)
    skipped, seen = Counter[str](), set[Path]()
    for path in paths:
        if not path.exists():
            raise LabError(f"There is no {path}.")
        finder = Finder(path, cache)
        for file in finder.text_files():
            if is_learners(file.path):
                skipped["nightlab's own"] += 1
            elif file.path not in seen:
                seen.add(file.path)
                files[_subject_of(file.path, file.path if is_each_file_a_subject else finder.root)].append(file)
                if len(files) > MAX_SUBJECTS:
                    raise LabError(f"That is over {MAX_SUBJECTS:,} subjects. Give the folder above {path} instead.")
        skipped += finder.skipped
    return files, skipped


def _subject_of(file: Path, root: Path) -> str:
    if file == root:
        name = Path(root.name.removesuffix(".gz")).stem
    else:  # a link may lead out of the root
        below = file.relative_to(root).parts if file.is_relative_to(root) else ()
        name = below[0] if len(below) > 1 else root.name
    return one_line(name, 100).lower() or "text"


def _texts(content: BinaryIO, file: TextFile, column: str) -> Iterator[Iterator[bytes]]:
    """The bytes as they are, but for UTF-16 and UTF-32, which become UTF-8."""
    if file.encoding == PARQUET:
        yield from (iter([cell.encode()]) for cell in parquet_cells(content, file.path, column))
    elif file.encoding in ("utf_16", "utf_32"):
        text = io.TextIOWrapper(content, file.encoding, newline="")
        yield (block.encode() for block in iter(partial(text.read, BLOCK), ""))
    else:
        yield iter(partial(content.read, BLOCK), b"")
