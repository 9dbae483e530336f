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
from nightlab.decoding import SAMPLE_BYTES, encoding_of, unzipped
from nightlab.errors import LabError
from nightlab.learner.passages import ENTRY, Passages, cut, key_of
from nightlab.learner.store import MANIFEST, is_learners
from nightlab.text import note, one_line

MAX_SUBJECTS = 1000
BLOCK = 2**20
CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\f\r\x1b"))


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
        _leave_out_learners(finder)
        links = {each.resolve(): each.name for each in finder.root.glob("*/") if each.is_symlink()}
        for file in finder.text_files(_encoding_of):
            if file.path not in seen:
                seen.add(file.path)
                files[_subject_of(file.path, file.path if is_each_file_a_subject else finder.root, links)].append(file)
                if len(files) > MAX_SUBJECTS:
                    raise LabError(f"That is over {MAX_SUBJECTS:,} subjects. Give the folder above {path} instead.")
        skipped += finder.skipped
    return files, skipped


def _leave_out_learners(finder: Finder) -> None:
    folders = [Path(name).parent for name in finder.stamps if name.endswith(f"/{MANIFEST}")]
    starts = tuple(f"{folder}/" for folder in folders if is_learners(folder))
    finder.stamps = {name: stamp for name, stamp in finder.stamps.items() if not name.startswith(starts)}
    finder.skipped["nightlab's own"] += len(starts)


def _encoding_of(path: Path) -> str | None:
    """The learner decodes nothing, so text in any other encoding will do: it has next to no control bytes."""
    if encoding := encoding_of(path):
        return encoding
    with unzipped(path) as (content, _):
        sample = content.read(SAMPLE_BYTES)
    return "bytes" if len(sample.translate(None, CONTROL_BYTES)) >= 0.99 * len(sample) else None


def _subject_of(file: Path, root: Path, links: dict[Path, str]) -> str:
    """`links` has where the root's linked subfolders lead."""
    if file == root:
        name = Path(root.name.removesuffix(".gz")).stem
    elif file.is_relative_to(root):
        name = root.name if file.parent == root else file.relative_to(root).parts[0]
    else:
        name = next((links[folder] for folder in file.parents if folder in links), root.name)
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
