"""The `cmd:` agent: any shell command that edits train.py."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from nightlab.agents.agent import Brief, Proposal
from nightlab.agents.prompt import write_prompt
from nightlab.errors import LabError
from nightlab.process import Child
from nightlab.text import last_lines

MAX_FILE_BYTES = 2**20
NOT_FOUND = (126, 127)  # the shell's statuses for a program that it can't run


class CommandAgent:
    name = "cmd"

    def __init__(self, command: str, limit: float, lab: Path, files: Callable[[], Sequence[Path]]) -> None:
        self._command, self._limit, self._lab, self._files = command, limit, lab, files
        self._has_run = False

    def check(self, program: str, script: bytes, device: str) -> str:
        if not self._command.strip():
            raise LabError("The agent `cmd:` needs a command after its colon.")
        return "Your command edits a scratch copy of the lab, with the prompt on its standard input."

    def propose(self, brief: Brief) -> Proposal:
        with tempfile.TemporaryDirectory(prefix="nightlab-agent-") as name, tempfile.TemporaryFile() as prompt:
            scratch = Path(name)
            self._copy_lab(scratch)
            edited = scratch / "train.py"
            edited.write_bytes(brief.script)
            prompt.write(write_prompt(brief).encode())
            prompt.seek(0)
            try:
                with Child(["sh", "-c", self._command], scratch, stdin=prompt, split_stderr=True) as child:
                    status = child.wait(self._limit)
            except TimeoutError:
                return _failed(brief, f"it was still working after {self._limit:g} s (agent_limit)")
            said = last_lines(child.log.text(), 1)
            if status:
                complaint = last_lines(child.errors.text(), 1) or said
                if status in NOT_FOUND and not self._has_run:
                    raise LabError(f"The agent's command can't be run: {complaint}")
                return _failed(brief, f"it exited with status {status}. {complaint}")
            self._has_run = True
            if not edited.is_file() or edited.stat().st_size > MAX_FILE_BYTES:
                return _failed(brief, f"it left no train.py of {MAX_FILE_BYTES // 2**20} MB or less")
            return Proposal(edited.read_bytes(), said or "(no description)")

    def _copy_lab(self, scratch: Path) -> None:
        for file in self._files():
            if file.is_file() and file.stat().st_size <= MAX_FILE_BYTES:
                copy = scratch / file.relative_to(self._lab)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)


def _failed(brief: Brief, why: str) -> Proposal:
    return Proposal(brief.script, "(the agent failed)", failure=f"The agent failed: {why}")
