"""How long an agent is left alone after it fails, or makes edits that are not worth training."""

import math
import time

from nightlab.agents.agent import Unavailable
from nightlab.agents.checking import Busy
from nightlab.text import one_line

LONGEST_PAUSE, LONGEST_QUOTA_WAIT = 300, 3600  # seconds
WASTED_EDITS = 3  # in a row, before the agent is treated as down
# A night that only --experiments can end gives up after this many failures in a row: about a minute, and an hour.
PATIENCE_AT_FIRST, PATIENCE = 7, 20


class Setbacks:
    def __init__(self) -> None:
        self.failures, self.complaint = 0, ""  # in a row, and the latest
        self._wasted, self._patience = 0, PATIENCE_AT_FIRST
        self._retry_at, self._failed_at = 0.0, -math.inf

    @property
    def pause(self) -> float:
        """Seconds until the agent may be asked again."""
        return max(0, self._retry_at - time.time())

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= self._patience

    def note_answer(self) -> None:
        self.failures, self._patience = 0, PATIENCE

    def note_edit(self, was_trained: bool) -> None:
        self._wasted = 0 if was_trained else self._wasted + 1
        if self._wasted >= WASTED_EDITS:
            self._back_off(self._wasted - WASTED_EDITS, f"Its last {self._wasted} edits were not worth training.")

    def note_failure(self, error: BaseException, asked: float) -> bool:
        """Says whether it is news: requests that were open together fail as one."""
        if isinstance(error, Busy):  # it is set up right
            self._patience = PATIENCE
        if asked <= self._failed_at:
            return False
        self._failed_at = time.monotonic()
        self._back_off(self.failures, str(error) or repr(error))
        if isinstance(error, Unavailable) and error.retry_at:
            self._retry_at = max(self._retry_at, min(error.retry_at, time.time() + LONGEST_QUOTA_WAIT))
        self.failures += self.pause <= LONGEST_PAUSE or not isinstance(error, Busy)  # a quota comes back by itself
        return True

    def _back_off(self, count: int, complaint: str) -> None:
        self._retry_at, self.complaint = time.time() + min(2**count, LONGEST_PAUSE), one_line(complaint)
