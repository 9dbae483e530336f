"""Keeps keys out of everything that an agent returns."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from nightlab.agents.agent import Agent, Brief, Call, Proposal, Unavailable
from nightlab.agents.reply import no_edit, starting_script
from nightlab.errors import LabError
from nightlab.text import one_line, printable

SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|\d|$)|_(AUTH|PAT|PASS)$", re.IGNORECASE)
SHORTEST_SECRET = 8  # shorter values are placeholders, such as `none`, and would match ordinary text
KEY_SHAPE = re.compile(
    r"\b(?:sk-[\w*-]{20,}|(?:hf|gsk|gh[opsu]|npm)_[A-Za-z0-9]{30,}|github_pat_\w{30,}|xai-[A-Za-z0-9]{30,}"
    r"|AIza[\w-]{35}|(?:AKIA|ASIA)[A-Z0-9]{16})"
    r"|(?<![\w-])eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+"  # a JSON web token, as logins use
    r"|(?<=Bearer )[\w.~+/=-]{20,}|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)"
)
MEMO_CHARACTERS, ERROR_CHARACTERS = 600, 500


def redact(text: str) -> str:
    for key in sorted(_keys_in(text), key=len, reverse=True):
        text = text.replace(key, "[redacted]")
    return text


def _keys_in(text: str) -> set[str]:
    values = {value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name)}
    return {value for value in values if len(value) >= SHORTEST_SECRET and value in text} | {*KEY_SHAPE.findall(text)}


class Redacted:
    """The agent, with its words as short lines that are safe to record."""

    def __init__(self, agent: Agent) -> None:
        self._agent, self.name = agent, agent.name

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        with _safe_errors():
            return _safe_line(self._agent.check(program, script, device, call), ERROR_CHARACTERS)

    def propose(self, brief: Brief, call: Call) -> Proposal:
        with _safe_errors():
            try:
                proposal = self._agent.propose(brief, call)
            except OSError as error:  # a full disk, say
                raise Unavailable(str(error)) from None
        before, after = (
            _keys_in(script.decode(errors="replace")) for script in (starting_script(brief), proposal.script)
        )
        if after - before:
            return no_edit(brief, "the edit held a key, so it was not taken")
        return Proposal(proposal.script, _safe_line(proposal.description), _safe_line(proposal.memo, MEMO_CHARACTERS))


@contextmanager
def _safe_errors() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise type(error)(_safe_line(str(error), ERROR_CHARACTERS), error.retry_at) from None
    except LabError as error:
        raise type(error)(_safe_line(str(error), ERROR_CHARACTERS)) from None


def _safe_line(text: str, limit: int = 300) -> str:
    """In this order: removing an escape code can join a key's halves, and a cut can leave one half unrecognised."""
    return one_line(redact(printable(text)), limit)
