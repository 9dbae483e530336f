"""`nightlab say` and `stop`: reaching a night from another terminal."""

import contextlib
import os
import signal
import time

from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.record.ledger import Ledger
from nightlab.text import one_line

MAX_HINT = 2000  # characters
PATIENCE = 30  # seconds


def give_hint(lab: Lab, text: str) -> str:
    hint = one_line(text, limit=len(text))
    if not 0 < len(hint) <= MAX_HINT:
        raise LabError(f"A hint takes 1 to {MAX_HINT} characters. Put anything longer in program.md or notes/.")
    lab.make_state()
    with Ledger(lab.ledger) as ledger:
        ledger.add_hint(hint)
    when = "from its next proposal on" if lab.holder() else "when a night starts or resumes"
    return f"A coding agent will see this {when}. `search` reads no hints."


def stop_night(lab: Lab) -> str:
    if (pid := lab.holder()) is None:
        return "Nothing is running in this lab."
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + PATIENCE
    while lab.holder() == pid:
        if time.monotonic() > deadline:
            raise LabError(f"Process {pid} has not ended. `kill -9 {pid}` loses nothing that is finished.")
    return "Stopped."
