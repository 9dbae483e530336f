"""`nightlab try`: one experiment on the working copy of train.py. Runs detached from its caller."""

import json
import os
import signal
import sys
from pathlib import Path

from nightlab.errors import LabError, reporting_errors
from nightlab.files import write_atomically
from nightlab.interrupts import heed_interrupts
from nightlab.lab import Lab
from nightlab.night.background import staying_awake
from nightlab.night.night import open_night
from nightlab.night.repository import restore_command
from nightlab.record.ledger import Edit
from nightlab.settings import Settings
from nightlab.text import last_lines, note


def attempt(lab: Lab, settings: Settings, tag: str | None, script: bytes, description: str) -> None:
    with open_night(lab, settings, tag, is_try=True) as night, staying_awake():
        night.publish()
        if not (had_baseline := bool(night.runs)):
            night.start_repeat()
            night.finish()
        if night.git.store(script) == night.incumbent.script:
            if had_baseline:
                raise LabError("train.py is the same as the incumbent. Edit it, then try again.")
            note("This train.py is the new night's baseline, so there was nothing to compare it with.")
            return
        if (best := night.incumbent).proposer not in ("baseline", "try"):
            restore = restore_command(best.commit)
            note(f"It must beat {best.proposer}'s {best.commit[:7]}. To build on that next time: {restore}")
        while night.needs_repeat:
            night.start_repeat()
            night.finish()
        night.start(Edit("try", script, night.script, description), is_try=True)
        run = night.finish()
        if run.status == "crash":
            note("The end of its log:\n" + last_lines(str(night.ledger.outcome(run)["log"]), 40))
        if run.status == "keep":
            note("train.py stays as it is, and is now the incumbent.")
        elif lab.script.is_file() and lab.script.read_bytes() == script:
            write_atomically(lab.script, night.script)
            note(f"train.py is back at the incumbent. To get the edit back: {restore_command(run.commit)}")
        else:
            note(
                "train.py has been edited since, so it is left as it is. "
                f"To go back to the incumbent: {restore_command(night.incumbent.commit)}"
            )


def main(root: str, request: str) -> None:
    """The script arrives on standard input, as it stood when `try` was typed."""
    lab, script = Lab(Path(root)), sys.stdin.buffer.read()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # the caller may cancel as soon as we return
    if os.fork():  # now an orphan, out of reach of a caller that kills its own process tree
        return
    settings, tag, description = json.loads(request)
    status: object = 1
    try:
        with reporting_errors():
            heed_interrupts()
            attempt(lab, Settings(**settings), tag, script, description)
        status = 0
    except SystemExit as stop:
        status = stop.code
    finally:
        write_atomically(lab.state / "try.status", str(status).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
