"""Keeps the machine awake."""

import contextlib
import shutil
import sys
from pathlib import Path

from nightlab.process import Child

INHIBIT = ["systemd-inhibit", "--what=sleep:idle", "--who=nightlab", "--why=A night is running", "sleep", "infinity"]
STAY_AWAKE = ["caffeinate", "-i", "-s"] if sys.platform == "darwin" else INHIBIT


def staying_awake() -> contextlib.AbstractContextManager[object]:
    return Child(STAY_AWAKE, Path("/")) if shutil.which(STAY_AWAKE[0]) else contextlib.nullcontext()
