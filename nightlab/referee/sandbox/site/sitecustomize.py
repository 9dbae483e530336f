"""Moves multiprocessing's semaphores into the run's temporary folder. Every Python in the sandbox imports this.

They would live in /dev/shm, which all programs share, so a run that could use it could leave weights there
or read a corpus. torch's compile workers need the semaphores.
"""

import _multiprocessing  # type: ignore[import-not-found]
import os
from typing import Any

Named: Any = _multiprocessing.SemLock


class SemLock(Named):  # type: ignore[misc]
    handle = ""  # pickled for a spawned process, and here the file's path

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        import ctypes
        import tempfile

        with tempfile.NamedTemporaryFile(prefix="semaphore-", delete=unlink) as file:
            file.truncate(64)
            made = cls._rebuild(file.name, kind, maxvalue, None)
        ctypes.CDLL(None).sem_init(made.memory, 1, value)
        return made

    @classmethod
    def _rebuild(cls, path: str, kind: int, maxvalue: int, name: None) -> Any:
        import ctypes
        import mmap

        with os.fdopen(os.open(path, os.O_RDWR), "r+b") as file:
            memory = (ctypes.c_char * 64).from_buffer(mmap.mmap(file.fileno(), 64))
        rebuilt = super()._rebuild(ctypes.addressof(memory), kind, maxvalue, None)
        rebuilt.memory, rebuilt.handle = memory, path
        return rebuilt


_multiprocessing.SemLock = SemLock
