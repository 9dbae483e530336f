"""Errors that are shown to users without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)  # what Python raises on a script that isn't one


class LabError(Exception):
    """Something that the user can fix. The message names the cause."""


@contextmanager
def reporting_errors() -> Iterator[None]:
    from nightlab.text import note

    try:
        yield
    except (LabError, OSError) as error:
        note(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        note("Stopped.")
        sys.exit(130)
