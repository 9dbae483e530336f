"""A scratch copy of the lab, in which a program is run and from which only train.py is taken."""

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightlab.agents.agent import Brief, Call, Proposal, Unavailable
from nightlab.agents.reply import MAX_SCRIPT_BYTES, no_edit, proposal_from
from nightlab.process import Child, passing_folder
from nightlab.text import last_lines

MAX_COPY_BYTES = 64 * 2**20
POLL_SECONDS = 0.1
PREFIX = "nightlab-agent-"


@dataclass(frozen=True)
class Workshop:
    root: Path  # the lab
    files: Callable[[], Sequence[Path]]  # what to copy from it
    launcher: Callable[[], Sequence[str]]  # a command prefix that hides the held-out text


@dataclass(frozen=True)
class Ended:
    status: int
    output: str
    errors: str

    @property
    def complaint(self) -> str:
        lines = (last_lines(self.errors, 12) or last_lines(self.output, 12)).splitlines()
        named = [line for line in lines if "error" in line.lower()]  # a usage message may follow it
        return " ".join([f"It exited with status {self.status}.", *(named[-1:] or lines[-3:])])


@dataclass(frozen=True)
class Scratch:
    folder: Path
    temp: Path

    def fill(self, workshop: Workshop, script: bytes) -> None:
        room = MAX_COPY_BYTES
        for file in workshop.files():
            with contextlib.suppress(FileNotFoundError):  # the user and the loop are at work in the lab
                if _is_small_file(file) and (size := file.stat().st_size) <= room:
                    copy = self.folder / file.relative_to(workshop.root)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, copy)
                    room -= size
        (self.folder / "train.py").unlink(missing_ok=True)  # the lab's may be read-only
        (self.folder / "train.py").write_bytes(script)

    def run(
        self, command: Sequence[str], prompt: str, limit: float, call: Call, env: Mapping[str, str] | None = None
    ) -> Ended:
        deadline = time.monotonic() + limit
        environment = {**os.environ, "TMPDIR": str(self.temp), "PWD": str(self.folder), **(env or {})}
        environment.pop("RAY_AUTH_TOKEN", None)  # with it, an agent could run code outside its confinement
        with tempfile.TemporaryFile(dir=self.temp) as stdin:
            stdin.write(prompt.encode())
            stdin.seek(0)
            with Child(command, self.folder, environment, stdin=stdin, split_stderr=True) as child:
                while True:
                    with contextlib.suppress(TimeoutError):
                        return Ended(child.wait(POLL_SECONDS), child.log.text(), child.errors.text())
                    give_up_if_due(call, deadline, limit)

    def take_edit(self, brief: Brief, reply: str) -> Proposal:
        script = self.folder / "train.py"
        if self.folder.is_symlink() or not _is_small_file(script):
            return no_edit(brief, "it left no train.py that is a plain file of at most 1 MB")
        return proposal_from(brief, script.read_bytes(), reply)


@contextlib.contextmanager
def open_scratch() -> Iterator[Scratch]:
    with passing_folder(PREFIX, Path(tempfile.gettempdir())) as area:
        scratch = Scratch(area / "lab", area / "tmp")
        scratch.folder.mkdir()
        scratch.temp.mkdir()
        yield scratch


def give_up_if_due(call: Call, deadline: float, limit: float) -> None:
    if call.dropped.is_set():
        raise Unavailable("The call was dropped.")
    if time.monotonic() > deadline:
        raise Unavailable(f"It was still working after {limit:g} s (agent_limit).")


def _is_small_file(path: Path) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(found.st_mode) and found.st_size <= MAX_SCRIPT_BYTES
