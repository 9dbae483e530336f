"""What one read trains on, replays and is scored on."""

import hashlib
from dataclasses import dataclass

import numpy as np

from nightlab.errors import LabError
from nightlab.learner.memory import Memory, merged
from nightlab.learner.passages import NOTHING, Passages, keys_in
from nightlab.learner.recipe import Recipe

HELD_OUT_BYTES = 2**15  # of each subject, at most
HELD_OUT_KEYS = np.uint64(2**64 // 16)  # a passage's own key decides, so that it stays unread wherever it turns up
SHORTEST_SUBJECT = 64  # bytes


@dataclass(frozen=True)
class Syllabus:
    fresh: dict[str, Passages]  # to read
    replay: dict[str, Passages]  # what it has read before, and this read does not bring again
    given: dict[str, Passages]  # held out from what it was given
    known: dict[str, Passages]  # held out from what it read before
    kept: Memory
    reservoir_share: int  # bytes for each subject

    @classmethod
    def of(
        cls, texts: dict[str, Passages], held_out: dict[str, Passages], memory: Memory, recipe: Recipe
    ) -> "Syllabus":
        texts, known = dict(texts), dict(memory.held_out)
        held_out = {subject: passages.sample(HELD_OUT_BYTES) for subject, passages in held_out.items()}
        known |= {subject: held_out[subject] for subject in held_out.keys() & known.keys()}
        given = {subject: each for subject, each in held_out.items() if subject in texts or subject not in known}
        if given.keys() <= texts.keys():  # otherwise the user's held-out text stands for all that is read
            read_before = keys_in(memory.reservoir.values())
            for subject in [subject for subject in texts if subject not in given]:
                texts[subject], given[subject] = _set_aside(texts[subject], read_before)
        given = {subject: Passages.of(passages) for subject, passages in sorted(given.items()) if len(passages)}
        unread = keys_in([*given.values(), *known.values(), *memory.held_out.values()])
        fresh = {subject: rest for subject, passages in texts.items() if len(rest := passages.without(unread)) > 1}
        if not fresh:
            raise LabError("Nothing is left to read: all of this text is held out.")
        if not given:
            raise LabError(f"That is too little text to hold some out. A subject needs {SHORTEST_SUBJECT} bytes.")
        share = recipe.reservoir // len(memory.reservoir | fresh)
        reservoir = {subject: each.without(unread) for subject, each in merged(memory.reservoir, {}, share).items()}
        present = keys_in(fresh.values())
        replay = {subject: rest for subject, passages in reservoir.items() if len(rest := passages.without(present))}
        return cls(fresh, replay, given, known, Memory(merged(known, given, HELD_OUT_BYTES), reservoir), share)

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


def _set_aside(text: Passages, read_before: np.ndarray) -> tuple[Passages, Passages]:
    """The text, and its part to hold out. A short one gives up its last tenth."""
    held_out = text.only(text.keys < HELD_OUT_KEYS).without(read_before).sample(HELD_OUT_BYTES)
    if len(held_out) and len(text.without(keys_in([held_out]))) >= 3 * len(held_out):
        return text, held_out
    if len(text) <= SHORTEST_SUBJECT:
        return text, NOTHING
    return _split_off_the_end(text)


def _split_off_the_end(text: Passages) -> tuple[Passages, Passages]:
    if len(text) > 16 * HELD_OUT_BYTES:  # few distinct passages, or nearly all of them read before
        return text, text.only(np.arange(len(text.entries)) == len(text.entries) - 1)
    *earlier, last = text
    size = min(len(last), len(text) // 10)
    is_there = np.array([True] * len(earlier) + [size < len(last), True])
    whole = Passages.of([*earlier, last[:-size], last[-size:]])
    whole.entries["opens"] = [*text.entries["opens"], True]
    return whole.only(is_there), Passages.of([last[-size:]])
