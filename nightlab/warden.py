"""Stands between nightlab and a command, and sees that none of the command's processes outlive either."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

PR_SET_CHILD_SUBREAPER = 36


def main(descriptors: str, *command: str) -> int:
    lifeline, *passed = map(int, descriptors.split(","))
    if sys.platform == "linux":  # orphans come to us, so a daemon can't slip away
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    began = time.monotonic()
    child = subprocess.Popen(command, pass_fds=passed, start_new_session=True)
    with contextlib.suppress(OSError):  # when memory runs out, Linux then picks the command and not nightlab
        Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
    for descriptor in passed:
        os.close(descriptor)

    def kill_group(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)

    def kill_when_cut() -> None:
        os.read(lifeline, 1)
        kill_group()

    signal.signal(signal.SIGTERM, kill_group)
    threading.Thread(target=kill_when_cut, daemon=True).start()
    status, seconds = child.wait(), time.monotonic() - began
    kill_group()
    while strays := psutil.Process().children():
        for stray in strays:
            stray.kill()
            stray.wait()

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    with contextlib.suppress(BrokenPipeError):
        os.write(lifeline, f"{peak} {seconds}".encode())
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
