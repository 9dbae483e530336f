"""Cached folders that are either whole or rebuilt."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from nightlab.files import sha256_of
from nightlab.text import note

MANIFEST = "manifest.json"


def cached_folder(folder: Path, build: Callable[[Path], None]) -> dict[str, str]:
    """Makes sure that `folder` holds what `build` wrote, and returns each file's SHA-256."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            digests = _digests(folder)
            if (folder / MANIFEST).is_file() and (folder / MANIFEST).read_bytes() == _manifest(digests):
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
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return digests


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): sha256_of(path) for path in files}


def _manifest(digests: dict[str, str]) -> bytes:
    return json.dumps(digests, indent=1).encode()
