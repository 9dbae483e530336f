"""Cached folders that are either whole or rebuilt."""

import fcntl
import json
import os
import shutil
import weakref
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from nightlab.files import sha256_of
from nightlab.text import note

MANIFEST = "manifest.json"
RECEIPT = ".checked"  # beside a folder: how its files stood when they last matched the manifest


def cached_folder(folder: Path, build: Callable[[Path], None]) -> dict[str, str]:
    """Makes sure that `folder` holds what `build` wrote, and returns each file's SHA-256."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            if (digests := _check(folder)) is not None:
                return digests
            note(f"The cache in {folder} is damaged. Rebuilding it.")
            shutil.rmtree(folder)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            digests = _digests(partial)
            (partial / MANIFEST).write_bytes(_manifest(digests))
            partial.rename(folder)
            folder.with_suffix(RECEIPT).write_bytes(_stamps(folder))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return digests


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Changes whenever the file does. No program can set the last of these back."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def claim(folder: Path, user: object) -> None:
    """Keeps `remove_unclaimed`, in any process, from this folder for as long as `user` lives."""
    descriptor = os.open(folder, os.O_RDONLY)
    weakref.finalize(user, os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_unclaimed(folder: Path) -> None:
    """Also removes what a failed or killed build of it left. No other process may be opening it."""
    if folder.exists():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        except OSError:  # in use, or on a file system that can't tell
            return
        finally:
            os.close(descriptor)
    shutil.rmtree(folder.with_suffix(".partial"), ignore_errors=True)
    for suffix in (".lock", RECEIPT):
        folder.with_suffix(suffix).unlink(missing_ok=True)


def _check(folder: Path) -> dict[str, str] | None:
    """The digests, if the folder is whole. Files are read only if they were touched since the last check."""
    manifest, receipt, stamps = folder / MANIFEST, folder.with_suffix(RECEIPT), _stamps(folder)
    if not manifest.is_file():
        return None
    if receipt.is_file() and receipt.read_bytes() == stamps:
        # A file's clock ticks coarsely, so one that is as new as the receipt may have changed unseen.
        newest = max(path.stat().st_ctime_ns for path in folder.rglob("*"))
        if newest < receipt.stat().st_mtime_ns:
            return dict(json.loads(manifest.read_bytes()))
    digests = _digests(folder)
    if manifest.read_bytes() != _manifest(digests):
        return None
    receipt.write_bytes(stamps)
    return digests


def _stamps(folder: Path) -> bytes:
    return json.dumps([(path.name, stamp(path.stat())) for path in sorted(folder.rglob("*"))]).encode()


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def _manifest(digests: dict[str, str]) -> bytes:
    return json.dumps(digests, indent=1).encode()
