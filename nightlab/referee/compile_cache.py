"""The one thing that runs share. It is kept as it stood when the clock started, so no learning carries over."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import stat
from pathlib import Path
from typing import Self

from filelock import FileLock

from nightlab.errors import LabError
from nightlab.files import entries_under, remove_tree, sha256_of, write_atomically

MAX_BYTES, MAX_FILES = 4 * 2**30, 20_000  # past either, it is emptied


class CompileCache:
    def __init__(self, folder: Path, starts_empty: bool = False) -> None:
        self.folder, self._starts_empty = folder, starts_empty
        # Beside the folder, out of the run's reach. The seal outlasts a supervisor that is killed.
        self._seal, self._lock = Path(f"{folder}.seal"), FileLock(f"{folder}.lock")

    @property
    def environment(self) -> dict[str, str]:
        """TMPDIR is here because torch keeps its precompiled headers in it."""
        folder = plain_name(self.folder)
        names = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "CUDA_CACHE_PATH": "cuda"}
        return {variable: str(folder / name) for variable, name in (names | {"TMPDIR": "tmp"}).items()}

    def __enter__(self) -> Self:
        self._lock.acquire()
        if self._seal.exists():
            self._roll_back()
        if self._starts_empty:
            remove_tree(self.folder)
        (self.folder / "tmp").mkdir(parents=True, exist_ok=True)
        os.utime(self.folder)
        self._opened = self.folder.stat().st_ctime_ns
        self.seal()  # a run that is killed before its clock starts may leave half a library, which torch would load
        return self

    def seal(self) -> None:
        """A mapped file can change and keep its times, so the run's own files are known by their content too."""
        sealed = {}
        for path, status in entries_under(str(self.folder)):
            is_new_file = stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= self._opened
            try:
                sealed[path] = (_version(status), sha256_of(Path(path)) if is_new_file else "")
            except OSError:  # a compile worker's passing file
                continue
        write_atomically(self._seal, json.dumps(sealed).encode())

    def __exit__(self, *_: object) -> None:
        try:
            self._roll_back()
        finally:
            self._lock.release()

    def _roll_back(self) -> None:
        sealed = json.loads(self._seal.read_bytes())
        sizes, scratch = [], f"{self.folder}/tmp/"
        for path, status in entries_under(str(self.folder)):
            version, digest = sealed.get(path, (None, ""))
            is_scratch = path.startswith(scratch) and not path.startswith(scratch + "torchinductor_")
            if not is_scratch and version == _version(status) and (not digest or digest == sha256_of(Path(path))):
                sizes.append(status.st_size)
            elif stat.S_ISDIR(status.st_mode):
                shutil.rmtree(path)
            else:
                Path(path).unlink()
        if self._starts_empty or sum(sizes) > MAX_BYTES or len(sizes) > MAX_FILES:
            remove_tree(self.folder)
        self._seal.unlink()


def plain_name(folder: Path) -> Path:
    """The folder, or a link to it: torch hands its own path and its cache's to the C++ compiler without quotes."""
    if not re.search(r"[\s'\"\\]", str(folder)):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    link = Path("/tmp", f"nightlab-{os.getuid()}-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder)
    if link.lstat().st_uid != os.getuid() or link.resolve() != folder.resolve():
        raise LabError(f"{link} is in the way. Remove it, or move {folder} to a path with no spaces or quotes.")
    return link


def _version(status: os.stat_result) -> int:
    """No program can set a file's ctime."""
    return 0 if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns
