"""What goes on beside the loop."""

import contextlib
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from nightlab.errors import LabError
from nightlab.process import Child

INHIBIT = ["systemd-inhibit", "--what=sleep:idle", "--who=nightlab", "--why=A night is running", "sleep", "infinity"]
STAY_AWAKE = ["caffeinate", "-i", "-s"] if sys.platform == "darwin" else INHIBIT


def staying_awake() -> contextlib.AbstractContextManager[object]:
    return Child(STAY_AWAKE, Path("/")) if shutil.which(STAY_AWAKE[0]) else contextlib.nullcontext()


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
