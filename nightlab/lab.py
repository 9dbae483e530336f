"""A lab's folder: where its files are, and who is working in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nightlab.decoding import read_text
from nightlab.errors import LabError
from nightlab.files import remove_tree, write_atomically


@dataclass(frozen=True)
class Lab:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> Self:
        """The nearest folder, from this one up, that has a lab.yaml. Else this one."""
        return cls(next((each for each in (folder, *folder.parents) if (each / "lab.yaml").is_file()), folder))

    @property
    def script(self) -> Path:
        return self.root / "train.py"

    @property
    def program(self) -> Path:
        return self.root / "program.md"

    @property
    def results(self) -> Path:
        return self.root / "results.tsv"

    @property
    def state(self) -> Path:
        return self.root / ".nightlab"

    @property
    def ledger(self) -> Path:
        return self.state / "ledger.sqlite"

    @property
    def notes(self) -> Path:
        return self.root / "notes"

    @property
    def live(self) -> Path:
        return self.state / "live.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def models(self) -> Path:
        return self.state / "models"

    @property
    def incoming(self) -> Path:
        """Weights that wait for their verdict."""
        return self.state / "incoming"

    @property
    def manual_model(self) -> Path:
        return self.models / "manual"

    def read_program(self) -> str:
        return read_text(self.program) if self.program.exists() else ""

    def check_is_lab(self) -> None:
        if not self.script.is_file():
            raise LabError(f"{self.root} is not a lab: it has no train.py. Make one with `nightlab init DIR`.")

    def make_state(self) -> None:
        self.check_is_lab()
        self.state.mkdir(exist_ok=True)
        write_atomically(self.state / ".gitignore", b"*\n")

    @contextmanager
    def held(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        self.make_state()
        lock = FileLock(self.state / "lock")
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            raise LabError(f"Another nightlab (pid {self.holder()}) is running in this lab.") from None
        try:
            self.live.unlink(missing_ok=True)
            remove_tree(self.incoming)
            self.incoming.mkdir()
            write_atomically(self.state / "pid", str(os.getpid()).encode())
            yield
        finally:
            (self.state / "pid").unlink(missing_ok=True)
            lock.release()

    def holder(self) -> int | None:
        """The process that is working in this lab. The lock decides, as a pid can outlast its process."""
        from filelock import FileLock, Timeout

        if not (self.state / "pid").exists():
            return None
        try:
            with FileLock(self.state / "lock", timeout=0.1):
                return None
        except Timeout:
            with suppress(FileNotFoundError):
                return int((self.state / "pid").read_text())
        return None
