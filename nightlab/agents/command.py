"""The `cmd:` agent: any shell command that edits train.py."""

import os
import re
import shlex

from nightlab.agents.agent import Brief, Call, Proposal, Unavailable
from nightlab.agents.prompt import write_prompt
from nightlab.agents.reply import starting_script
from nightlab.agents.workshop import Workshop, open_scratch
from nightlab.errors import LabError
from nightlab.settings import Settings

ASSIGNMENT = re.compile(r"(?!PATH=)[A-Za-z_]\w*=[^$`]*")
PLAIN_WORD = re.compile(r"(~/)?[\w./+ -]+")
# Succeeds for a keyword, a builtin, a program on the PATH or an executable file.
FINDS = 'case $1 in */*) test -f "$1" && test -x "$1";; *) command -v -- "$1";; esac'


class CommandAgent:
    name = "cmd"

    def __init__(self, command: str, settings: Settings, workshop: Workshop) -> None:
        self._command, self._settings, self._workshop = command, settings, workshop

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        if not self._command.strip():
            raise LabError("The agent `cmd:` needs a command after its colon.")
        if self._settings.max_cost:
            raise LabError("A `cmd:` agent reports no cost, so max_cost can't be enforced. Leave it out.")
        limit = self._settings.agent_limit
        with open_scratch() as scratch:
            parsed = scratch.run(["sh", "-n", "-c", self._command], "", limit, call)
            if parsed.status:
                raise LabError(f"The agent's command is not valid shell: {parsed.errors}")
            scratch.fill(self._workshop, script)
            name = _program_of(self._command)
            if name and scratch.run(["sh", "-c", FINDS, "sh", name], "", limit, call).status:
                raise LabError(
                    f"The agent's command can't be run: {name} is not on the PATH, "
                    "nor an executable file in the scratch copy of the lab."
                )
        return "Your command edits a scratch copy of the lab, with the prompt on its standard input."

    def propose(self, brief: Brief, call: Call) -> Proposal:
        with open_scratch() as scratch:
            scratch.fill(self._workshop, starting_script(brief))
            command = [*self._workshop.launcher(), "sh", "-c", self._command]
            ended = scratch.run(command, write_prompt(brief), self._settings.agent_limit, call)
            if ended.status:
                raise Unavailable(ended.complaint)
            return scratch.take_edit(brief, ended.output)


def _program_of(command: str) -> str | None:
    """The command's first program, unless only running it would tell."""
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    try:
        name = next((word for word in words if not ASSIGNMENT.fullmatch(word)), "")
        is_function_or_redirection = name.isdecimal() or (words.get_token() or "").startswith("(")
    except ValueError:  # quoting that sh reads and shlex doesn't, as in a here-document
        return None
    return os.path.expanduser(name) if PLAIN_WORD.fullmatch(name) and not is_function_or_redirection else None  # noqa: PTH111
