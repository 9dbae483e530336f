"""What goes on beside the loop."""

import contextlib
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nightlab.errors import LabError
from nightlab.process import Child

INHIBIT = ["systemd-inhibit", "--what=sleep:idle", "--who=nightlab", "--why=A night is running", "sleep", "infinity"]
STAY_AWAKE = ["caffeinate", "-i", "-s"] if sys.platform == "darwin" else INHIBIT


def staying_awake() -> contextlib.AbstractContextManager[object]:
    return Child(STAY_AWAKE, Path("/")) if shutil.which(STAY_AWAKE[0]) else contextlib.nullcontext()


class OutOfTime(BaseException):
    """Like Ctrl-C, it passes through whatever catches errors."""


@contextlib.contextmanager
def interrupted_at(deadline: float) -> Iterator[None]:
    """Raises OutOfTime in the main thread. `deadline` is on the monotonic clock."""

    def give_up(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, min(max(deadline - time.monotonic(), 1e-3), 1e8))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


@contextlib.contextmanager
def ticking(tick: Callable[[], None]) -> Iterator[None]:
    """Calls `tick` each second. A full disk or an unreadable file is left for the loop to meet and report."""
    done = threading.Event()

    def keep_ticking() -> None:
        while True:
            with contextlib.suppress(LabError, OSError):
                tick()
            if done.wait(1):
                return

    thread = threading.Thread(target=keep_ticking, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
