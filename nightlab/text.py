"""Text from files, agents and logs, made safe to show."""

import os
import re
import sys
from pathlib import Path
from typing import TextIO

ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text without anything that a terminal would obey."""
    text = text.encode(errors="replace").decode()  # an argument may hold bytes that are not text
    return CONTROL.sub("", ESCAPE_SEQUENCE.sub("", text.replace("\r\n", "\n").replace("\r", "\n")))


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def last_lines(text: str, count: int) -> str:
    return "\n".join([line for line in printable(text).splitlines() if line.strip()][-count:])


def note(message: str) -> None:
    """Progress goes to stderr, so that stdout holds only a command's result."""
    say(message, sys.stderr)


def say(message: str, stream: TextIO | None = None) -> None:
    """A terminal that has gone away, or a full disk under a log, is no reason to stop."""
    stream = stream or sys.stdout
    try:
        print(printable(message), file=stream, flush=True)
    except OSError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
