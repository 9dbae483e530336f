"""The order of a read: its subjects take turns so as to end together, with replays in between."""

from dataclasses import dataclass

import numpy as np

from nightlab.learner.passages import Passages, Symbols
from nightlab.learner.state import Job, State, Subject

GOLDEN = (5**0.5 - 1) / 2  # its multiples fill the unit interval evenly, however few are taken
MAX_REPLAYS = 8  # of each byte in the reservoir, in a read of up to HORIZON reservoirs
HORIZON = 4


@dataclass(frozen=True)
class Stretch:
    symbols: Symbols
    subject: str
    caution: float


class Stream:
    """Its position is `state.job`, so a saved state resumes at the same byte."""

    def __init__(self, state: State, fresh: dict[str, Passages], replay: dict[str, Passages], passes: int, digest: str):
        self._state, self._fresh, self._replay = state, fresh, list(replay.items())
        self._lengths = {subject: passes * len(passages) for subject, passages in fresh.items()}
        self.length = sum(self._lengths.values())
        if state.job is None or state.job.digest != f"{digest} x {passes}" or state.job.done == self._lengths:
            starts = {subject: state.subjects.get(subject, Subject()).bookmark for subject in fresh}
            state.job = Job(digest=f"{digest} x {passes}", starts=starts, done=dict.fromkeys(fresh, 0))
        self.job = state.job
        self._replay_ends = np.cumsum([0, *map(len, replay.values())])
        # A few passages that an edit removed must not be learned by heart.
        wanted = state.recipe.replay * min(self.length, HORIZON * state.recipe.reservoir)
        self.caution = min(1, MAX_REPLAYS * int(self._replay_ends[-1]) / max(wanted, 1))
        self._share = self.caution * state.recipe.replay

    @property
    def done(self) -> int:
        return sum(self.job.done.values())

    @property
    def positions(self) -> dict[str, int]:
        return {subject: self.job.starts[subject] + done for subject, done in self.job.done.items()}

    def take(self, size: int) -> Stretch:
        job = self.job
        if job.replayed + size / 2 < self._share * (job.replayed + self.done + size):
            return self._take_replay(size)
        if job.turn_left < size / 2 or job.done[job.subject] == self._lengths[job.subject]:
            job.subject = min(job.done, key=lambda subject: job.done[subject] / self._lengths[subject])
            job.turn_left = self._state.recipe.turn
        subject, text = job.subject, self._fresh[job.subject]
        start, size = self.positions[subject], min(size, self._lengths[subject] - job.done[subject])
        job.done[subject] += size
        job.turn_left -= size
        self._state.subjects.setdefault(subject, Subject()).bookmark = (start + size) % len(text)
        return Stretch(text.symbols(start - 1, size + 1), subject, self.caution)

    def _take_replay(self, size: int) -> Stretch:
        job = self.job
        self._state.replays += 1
        at = int(self._state.replays * GOLDEN % 1 * self._replay_ends[-1])
        index = int(self._replay_ends.searchsorted(at, "right")) - 1
        subject, text = self._replay[index]
        symbols = text.symbols(at - int(self._replay_ends[index]), min(size, len(text)) + 1)
        job.replayed += len(symbols) - 1
        return Stretch(symbols, subject, self.caution)
