"""Starts a `try` that outlives its caller, and follows it."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import IO

from nightlab.errors import LabError
from nightlab.interrupts import noting
from nightlab.lab import Lab
from nightlab.settings import Settings


def run_try(lab: Lab, settings: Settings, tag: str | None, description: str) -> int:
    """Returns its exit status. Ctrl-C cancels it, and any other end of this command leaves it running."""
    with noting(signal.SIGINT) as is_cancelled:
        return follow_try(lab, _start(lab, settings, tag, description), is_cancelled)


def _start(lab: Lab, settings: Settings, tag: str | None, description: str) -> int:
    """Returns its process group."""
    lab.make_state()
    with (lab.state / "try.log").open("ab") as log:
        # The lock goes with the open file, so it is held for as long as the try has this as its output.
        if not _lock(log, fcntl.LOCK_EX):
            raise LabError("An earlier `try` is still running. Follow it with `nightlab try --wait`.")
        log.truncate(0)
        (lab.state / "try.status").unlink(missing_ok=True)
        request = json.dumps([settings.model_dump(mode="json"), tag, description])
        command = [sys.executable, "-P", "-m", "nightlab.night.attempt", str(lab.root), request]
        launcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        launcher.communicate(lab.script.read_bytes())
    return launcher.pid


def follow_try(lab: Lab, group: int | None = None, is_cancelled: Callable[[], bool] = bool) -> int:
    """Prints the latest try's output from its start, and returns its exit status."""
    if not (lab.state / "try.log").exists():
        raise LabError("There is no `try` to wait for. Start one with `nightlab try -m TEXT`.")
    with (lab.state / "try.log").open("rb") as log:
        has_ended = False
        while not has_ended:
            if group and is_cancelled():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(group, signal.SIGINT)
                group = None
            time.sleep(0.05)
            has_ended = _lock(log, fcntl.LOCK_SH)
            sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
        status = lab.state / "try.status"
        if not status.exists():
            raise LabError("The `try` was killed before it ended. Run it again.")
        return int(status.read_text())


def _lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
