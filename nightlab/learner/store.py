"""The weights directory. Files are written once under new names, and count only when the manifest names them."""

import contextlib
import fcntl
import json
import os
import re
import resource
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from pydantic import ValidationError

from nightlab.errors import LabError
from nightlab.files import remove_tree, write_atomically
from nightlab.learner.state import FILE_PATTERN, FORMAT_VERSION, Manifest

MANIFEST, LOCK = "manifest.json", ".lock"


class Store:
    """New files go to `folder`. Those in `pinned` are open files of a directory that is only read."""

    def __init__(self, folder: Path, manifest: Manifest | None = None, pinned: dict[str, BinaryIO] | None = None):
        self.folder, self.manifest, self._pinned = folder, manifest, pinned or {}
        self._uncommitted: set[str] = set()
        (folder / "experts").mkdir(parents=True, exist_ok=True)

    def has(self, name: str) -> bool:
        return name in self._pinned or (self.folder / name).exists()

    def size(self, name: str) -> int:
        """Of a pinned file; 0 if it is gone."""
        return os.fstat(self._pinned[name].fileno()).st_size if name in self._pinned else 0

    def read(self, name: str) -> bytes:
        if file := self._pinned.get(name):
            file.seek(0)
            return file.read()
        return (self.folder / name).read_bytes()

    def write(self, stem: str, content: bytes, mode: int = 0o666) -> str:
        name = f"{stem}-{secrets.token_hex(6)}.safetensors"
        with open(self.folder / name, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(content)
        self._uncommitted.add(name)
        return name

    def discard(self, name: str | None) -> None:
        """Deletes a file, unless a manifest names it."""
        if name in self._uncommitted:
            self._uncommitted.remove(name)
            (self.folder / name).unlink()

    def commit(self, manifest: Manifest) -> None:
        for path in (*(self.folder / name for name in self._uncommitted), self.folder / "experts", self.folder):
            _sync(path)
        self._uncommitted.clear()  # from here on, the manifest may name them
        write_atomically(self.folder / MANIFEST, manifest.model_dump_json(indent=1).encode())
        _sync(self.folder)
        self.manifest = manifest
        self.sweep()

    def sweep(self) -> None:
        """Deletes what is superseded, and what a killed process left."""
        self._uncommitted.clear()
        named = self.manifest.files if self.manifest else set()
        for path in (*self.folder.iterdir(), *(self.folder / "experts").iterdir()):
            if re.match(FILE_PATTERN, name := path.relative_to(self.folder).as_posix()) and name not in named:
                path.unlink()


def read_manifest(weights: Path) -> Manifest:
    path = weights / MANIFEST
    if not path.is_file():
        raise LabError(f"{weights} holds no learner. Make one with: nightlab learner read PATH --weights DIR --save")
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and (version := content.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise LabError(f"{path} has format {version!r}, and this nightlab reads {FORMAT_VERSION}. Upgrade it.")
        return Manifest.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise LabError(f"{path} is damaged, or is not a learner's: {where}: {problem['msg'].lower()}.") from None
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is damaged: {error}") from None


def is_learners(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "experts").is_dir() and any(folder.glob("routers-*"))


@contextmanager
def for_saving(weights: Path) -> Iterator[Store]:
    is_new = _is_new(weights)
    weights.mkdir(parents=True, exist_ok=True)
    if not is_new:
        read_manifest(weights)  # before anything is written to a folder that may be something else
    try:
        with FileLock(weights / LOCK, timeout=0):
            store = Store(weights, read_manifest(weights) if (weights / MANIFEST).exists() else None)
            if store.manifest:
                _require(weights, store.manifest)
            if not (ignored := weights / ".gitignore").exists():
                ignored.write_text("# It quotes what the learner has read.\ntext-*\n")
            try:
                yield store
            finally:
                store.manifest = read_manifest(weights) if (weights / MANIFEST).exists() else None
                store.sweep()
    except Timeout:
        raise LabError(f"Another `read --save` is writing to {weights}. Let it end first.") from None


@contextmanager
def for_looking(weights: Path, cache: Path, may_be_new: bool = False) -> Iterator[Store]:
    """Never writes to `weights`, and keeps its state of this moment even while another process saves there."""
    with ExitStack() as stack:
        manifest, pinned = None, {}
        if not (may_be_new and _is_new(weights)):
            with contextlib.suppress(ValueError, OSError):  # a Mac may refuse
                resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
            read_manifest(weights)
            with _opened(weights) as folder:
                with contextlib.suppress(OSError):  # a network file system may not lock folders
                    fcntl.flock(folder, fcntl.LOCK_SH)  # holds back write_atomically, and so the sweep after it
                _require(weights, manifest := read_manifest(weights))
                names = [name for name in manifest.files if os.access(weights / name, os.R_OK)]
                pinned = {name: stack.enter_context((weights / name).open("rb")) for name in names}
        yield Store(stack.enter_context(scratch_in(cache)), manifest, dict(pinned))


@contextmanager
def scratch_in(cache: Path) -> Iterator[Path]:
    """A private folder that is deleted afterwards, or by the next one if its process is killed."""
    (parent := cache / "learner").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with FileLock(parent / LOCK):
            for other in parent.glob("scratch-*"):
                with contextlib.suppress(OSError), FileLock(other / LOCK, timeout=0):
                    remove_tree(other)
            folder = Path(tempfile.mkdtemp(prefix="scratch-", dir=parent))
            stack.enter_context(FileLock(folder / LOCK))
        stack.callback(remove_tree, folder)
        yield folder


def _is_new(weights: Path) -> bool:
    if (weights / MANIFEST).exists():
        return False
    if weights.is_file():
        raise LabError(f"{weights} is a file, and --weights takes a folder.")
    names = [path.relative_to(weights).as_posix() for path in (*weights.glob("[!.]*"), *weights.glob("experts/*"))]
    ours = {name for name in names if re.match(FILE_PATTERN, name)}
    if any(name.startswith("experts/") for name in ours):  # a learner's first commit comes before any expert's file
        raise LabError(f"{weights} holds experts, but its {MANIFEST} is gone. Put it back, or use another folder.")
    if strangers := [name for name in names if name != "experts" and name not in ours]:
        raise LabError(f"{weights} holds {strangers[0]} and no learner. Give --weights a new or empty folder.")
    return True


def _require(weights: Path, manifest: Manifest) -> None:
    if missing := sorted(name for name in manifest.latest.files if not os.access(weights / name, os.R_OK)):
        raise LabError(
            f"{weights} lacks {missing[0]}, or can't read it. Copy a learner only while nothing saves to it."
        )


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
