"""Small jobs on files."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """An interruption leaves the old content or the new."""
    path = path.resolve()
    partial, folder = path.with_name(f".{path.name}.partial"), os.open(path.parent, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a network file system may not lock folders
            fcntl.flock(folder, fcntl.LOCK_EX)  # writers share the partial file
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        os.close(folder)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entries_under(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each folder after its contents. Links are not followed."""
    try:
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):  # a run may have locked it
            Path(folder).chmod(0o700)
        entries = list(os.scandir(folder))
    except FileNotFoundError:
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from entries_under(entry.path)
        try:
            yield entry.path, entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue


def remove_tree(folder: Path) -> None:
    """Also one that a run has made read-only, and one that is not there."""
    for _ in entries_under(str(folder)):  # which unlocks each folder
        pass
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)
