"""Which files under a path hold text, and which are skipped."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nightlab.corpus.cache import stamp
from nightlab.corpus.ignoring import git_ignored
from nightlab.decoding import encoding_of
from nightlab.errors import LabError

MAX_DEPTH = 100
MAX_FILES = 2_000_000
LAB_FILES = {"lab.yaml", "train.py", "prepare.py", "program.md", "results.tsv", "run.log", "report.html"}
PARQUET = "parquet"


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str  # or PARQUET


class Finder:
    """Lists a file or a folder. No file is opened before `text_files`, so listing is quick."""

    def __init__(self, root: Path, cache: Path) -> None:
        self.root, self._cache = root.resolve(), str(cache.resolve())
        if self._is_nightlabs(str(self.root)):
            raise LabError(f"{root} is where nightlab keeps its own files. Move the text somewhere else.")
        self._list(git_ignored(str(self.root)) if self.root.is_dir() else set())
        if not self.stamps and self.skipped["git-ignored"]:  # then the rules are there to keep this data out of git
            self._list(set())

    def text_files(self, encoding_of: Callable[[Path], str | None] = encoding_of) -> Iterator[TextFile]:
        """In order of name. Binaries are added to `skipped` as they are met."""
        for path in map(Path, sorted(self.stamps)):
            if encoding := PARQUET if suffix_of(path) == ".parquet" else encoding_of(path):
                yield TextFile(path, encoding)
            else:
                self.skipped["binary"] += 1

    def _list(self, ignored: set[str]) -> None:
        self.stamps: dict[str, tuple[int, int, int]] = {}  # of each file that may be text
        self.skipped: Counter[str] = Counter()  # by reason; a folder counts once
        self.sources = {self.root}  # with whatever its links lead to outside it
        self._visited = {str(folder) for folder in (self.root, *self.root.parents)}
        if self.root.is_dir():
            self._walk(str(self.root), ignored, 0)
        elif self.root.is_file():
            self.stamps[str(self.root)] = stamp(self.root.stat())
        else:
            problem = "is neither a regular file nor a folder" if self.root.exists() else "is no longer there"
            raise LabError(f"The data at {self.root} {problem}.")

    def _walk(self, folder: str, ignored: set[str], depth: int) -> None:
        # Paths stay strings here: making 100,000 Path objects takes longer than listing their files.
        with os.scandir(folder) as scan:
            entries = {entry.name: entry for entry in scan}
        if depth > MAX_DEPTH or len(self.stamps) + len(entries) > MAX_FILES:
            raise LabError(f"{self.root} is past the limit of {MAX_FILES:,} files, in folders {MAX_DEPTH} deep.")
        if depth and ".git" in entries:
            ignored = git_ignored(folder)
        is_lab = "lab.yaml" in entries
        for name, entry in entries.items():
            is_link = entry.is_symlink()
            target = os.path.realpath(entry) if is_link else entry.path
            if name.startswith("."):
                self.skipped["hidden"] += 1
            elif entry.path in ignored:
                self.skipped["git-ignored"] += 1
            elif (is_lab and name in LAB_FILES) or target == self._cache or (is_link and self._is_nightlabs(target)):
                self.skipped["nightlab's own"] += 1
            elif is_link and not os.path.exists(entry):  # noqa: PTH110
                self.skipped["broken link"] += 1
            elif entry.is_file():
                self.stamps[entry.path] = stamp(entry.stat())
                if is_link and not self._is_inside(target):
                    self.sources.add(Path(target))
            elif not entry.is_dir():
                self.skipped["not a regular file"] += 1
            elif target not in self._visited and not (is_link and self._is_inside(target)):
                self._visited.add(target)
                if is_link:
                    self.sources.add(Path(target))
                self._walk(target, git_ignored(target) if is_link else ignored, depth + 1)

    def _is_inside(self, resolved: str) -> bool:
        return f"{resolved}/".startswith(f"{self.root}/")

    def _is_nightlabs(self, resolved: str) -> bool:
        return f"{resolved}/".startswith(f"{self._cache}/") or "/.nightlab/" in f"{resolved}/"


def suffix_of(path: Path) -> str:
    return "." + path.name.lower().removesuffix(".gz").partition(".")[2].rpartition(".")[2]
