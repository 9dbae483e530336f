"""A child process with a bounded log, whose descendants all end with it."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Self

import psutil

LOG_LIMIT = 2**18  # bytes kept from each end of a log


class Log:
    """The beginning and the end of a stream, which is read in the background."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._head, self._tail, self._size = b"", b"", 0
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            while chunk := stream.read(65_536):
                room = LOG_LIMIT - len(self._head)
                self._head += chunk[:room]
                self._tail = (self._tail + chunk[room:])[-LOG_LIMIT:]
                self._size += len(chunk)

    def text(self) -> str:
        self._reader.join(timeout=2)
        skipped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{skipped} bytes left out]\n".encode() if skipped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


class Child:
    """Runs under a warden, which kills the whole tree once the lifeline closes: at `end`, or when we die."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        env: Mapping[str, str] | None = None,
        *,
        stdin: IO[bytes] | int = subprocess.DEVNULL,
        split_stderr: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.peak_memory_mb, self.seconds = 0.0, 0.0  # known once it has ended
        self._lifeline, far_end = socket.socketpair()
        descriptors = [far_end.fileno(), *pass_fds]
        with far_end:
            self._warden = subprocess.Popen(
                [sys.executable, "-P", "-m", "nightlab.warden", ",".join(map(str, descriptors)), *command],
                cwd=folder,
                env=env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if split_stderr else subprocess.STDOUT,
                bufsize=0,
                pass_fds=descriptors,
                start_new_session=True,
            )
        assert self._warden.stdout
        self.pid = self._warden.pid
        self.log = Log(self._warden.stdout)
        self.errors = Log(self._warden.stderr) if self._warden.stderr else self.log

    def wait(self, seconds: float) -> int:
        """The exit status, which is 128 + N after signal N."""
        try:
            return self._warden.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            raise TimeoutError from None

    def end(self) -> None:
        with contextlib.suppress(OSError):  # macOS refuses once the warden has gone
            self._lifeline.shutdown(socket.SHUT_WR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lifeline:
            self.end()
            self._warden.wait()
            self.peak_memory_mb, self.seconds = map(float, (self._lifeline.recv(64) or b"0 0").split())


@contextlib.contextmanager
def passing_folder(prefix: str, parent: Path) -> Iterator[Path]:
    """A folder for a child to work in. Those that killed processes have left are removed first."""
    for folder in parent.glob(f"{prefix}*-*"):
        owner = folder.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name).resolve()
