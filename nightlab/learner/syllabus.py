"""What one read trains on, replays and is scored on."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nightlab.errors import LabError
from nightlab.learner.memory import Memory, merged
from nightlab.learner.passages import NOTHING, Passages, key_of, keys_in

HELD_OUT_BYTES, HELD_OUT_SHARE = 2**15, 1 / 16  # of each subject: whichever is less
SHORTEST_SUBJECT = 64  # bytes


@dataclass(frozen=True)
class Syllabus:
    fresh: dict[str, Passages]  # to read
    replay: dict[str, Passages]  # what it has read before, and this read does not bring again
    given: dict[str, Passages]  # held out from what it was given
    known: dict[str, Passages]  # held out from what it read before
    untraced: list[str]  # subjects that it has read, and has no text of
    kept: Memory
    reservoir_share: int  # the most bytes for one subject

    @classmethod
    def of(
        cls,
        texts: dict[str, Passages],
        held_out: dict[str, Passages],
        memory: Memory,
        capacity: int,
        subjects_read: Collection[str] = (),
    ) -> "Syllabus":
        """`capacity` is the reservoir's."""
        texts, named = dict(texts), {subject: each.sample(HELD_OUT_BYTES) for subject, each in held_out.items()}
        given = {subject: each for subject, each in named.items() if subject in texts or subject not in subjects_read}
        known = memory.held_out | {subject: each for subject, each in named.items() if subject in subjects_read}
        is_all_covered = not given.keys() <= texts.keys()  # by held-out text of another name
        read_before = keys_in(memory.reservoir.values())
        for subject, text in texts.items():
            stored = memory.held_out.get(subject, NOTHING)
            if subject not in given and not is_all_covered:
                given[subject] = _set_aside(text, stored, read_before)
            texts[subject] = text.isolating([*stored, *given.get(subject, NOTHING)])
        given = {subject: Passages.of(passages) for subject, passages in sorted(given.items()) if len(passages)}
        still_held = merged(known, given, HELD_OUT_BYTES)  # as a read that resumes will find them
        unread = keys_in([*given.values(), *held_out.values(), *still_held.values()])
        fresh = {subject: rest for subject, passages in texts.items() if len(rest := passages.without(unread)) > 1}
        if not fresh:
            raise LabError("Nothing is left to read: all of this text is held out.")
        if not given and max(map(len, texts.values())) > SHORTEST_SUBJECT:
            raise LabError("It has read all of this text before, so none can measure the gain. Add --held-out PATH.")
        if not given:
            raise LabError(f"That is too little text to hold some out. A subject needs {SHORTEST_SUBJECT} bytes.")

        present, old = keys_in(fresh.values()), {name: each.without(unread) for name, each in memory.reservoir.items()}
        wishes = [len(old.get(name, NOTHING).without(present)) + len(fresh.get(name, NOTHING)) for name in old | fresh]
        reservoir = merged(old, {}, share := _fair_share(wishes, capacity))
        replay = {subject: rest for subject, passages in reservoir.items() if len(rest := passages.without(present))}
        untraced = sorted(set(subjects_read) - fresh.keys() - memory.reservoir.keys())
        known = {subject: rest for subject, passages in known.items() if len(rest := passages.without(present))}
        return cls(fresh, replay, given, known, untraced, Memory(still_held, reservoir), share)

    @property
    def digest(self) -> str:
        return digest_of(self.fresh)

    def memory_after(self, positions: dict[str, int]) -> Memory:
        """Once each subject has been read up to its position."""
        read = {subject: each.only(each.ends <= positions[subject]) for subject, each in self.fresh.items()}
        return Memory(self.kept.held_out, merged(self.kept.reservoir, read, self.reservoir_share))


def digest_of(texts: dict[str, Passages]) -> str:
    digest = hashlib.sha256()
    for subject in sorted(texts):
        digest.update(subject.encode() + texts[subject].keys.tobytes())
    return digest.hexdigest()[:16]


def _set_aside(text: Passages, stored: Passages, read_before: NDArray[np.uint64]) -> Passages:
    """The passages' own keys decide, so the same text gives the same choice wherever it turns up."""
    if len(text) <= SHORTEST_SUBJECT:
        return NOTHING
    wanted = min(HELD_OUT_BYTES, int(len(text) * HELD_OUT_SHARE))
    chosen = sorted(text.without(read_before).sample(wanted), key=key_of)
    if (total := sum(map(len, chosen))) > 2 * wanted:  # of a short text, a whole passage is too much to give up
        chosen[-1] = chosen[-1][total - 2 * wanted :]
    return Passages.of(chosen).isolating(stored).without(read_before) or stored


def _fair_share(wishes: list[int], capacity: int) -> int:
    """What the small subjects leave goes to the large."""
    for others, wish in reversed(list(enumerate(sorted(wishes, reverse=True)))):
        if wish * (others + 1) >= capacity:
            return capacity // (others + 1)
        capacity -= wish
    return max(wishes)
