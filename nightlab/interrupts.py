"""Ctrl-C and SIGTERM, which can come between any two instructions."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

RETRY_SECONDS = 0.05


def heed_interrupts() -> None:
    """From now on both raise KeyboardInterrupt, as does one that came while they were blocked."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background jobs with it ignored
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _interrupt_again
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that is raised in a finaliser, and GitPython runs one for every command."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(RETRY_SECONDS, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        sys.__unraisablehook__(lost)


@contextmanager
def noting(*signals: signal.Signals) -> Iterator[Callable[[], bool]]:
    """The first of these signals is only noted, for the block to ask about. The next one interrupts as usual."""
    heeded = [each for each in signals if signal.getsignal(each) != signal.SIG_IGN]
    earlier: dict[signal.Signals, Any] = {}

    def restore(*_: object) -> None:
        while earlier:
            signal.signal(*earlier.popitem())

    earlier.update({each: signal.signal(each, restore) for each in heeded})
    try:
        yield lambda: bool(heeded) and not earlier
    finally:
        restore()
