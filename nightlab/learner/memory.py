"""The text that is kept with the weights: each subject's held-out passages, and a reservoir of what it has read."""

from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from nightlab.errors import LabError
from nightlab.learner.passages import NOTHING, Passages
from nightlab.learner.store import Store
from nightlab.text import note

KINDS = ("held_out", "reservoir")


@dataclass(frozen=True)
class Memory:
    held_out: dict[str, Passages] = field(default_factory=dict)
    reservoir: dict[str, Passages] = field(default_factory=dict)

    @classmethod
    def load(cls, store: Store) -> "Memory":
        memory, file = cls(), store.manifest.text if store.manifest else None
        if file and not store.has(file):
            note(f"{file} is gone, so the learner can neither replay what it knew nor measure what it forgets.")
        elif file:
            try:
                arrays = safetensors.numpy.load(store.read(file))
                for name in [name for name in arrays if name.startswith(KINDS)]:
                    kind, _, subject = name.partition("/")
                    pieces = np.split(arrays[name], arrays[f"ends/{name}"][:-1])
                    getattr(memory, kind)[subject] = Passages.of(piece.tobytes() for piece in pieces)
            except (SafetensorError, KeyError) as error:
                raise LabError(f"The learner's {file} is damaged: {error}") from None
        return memory

    def save(self, store: Store) -> str:
        """For its owner alone to read: the files that it quotes may have been private."""
        arrays: dict[str, np.ndarray] = {}
        for kind in KINDS:
            for subject, passages in getattr(self, kind).items():
                if len(passages):
                    arrays[f"{kind}/{subject}"] = np.frombuffer(b"".join(passages), np.uint8)
                    arrays[f"ends/{kind}/{subject}"] = passages.entries["length"].cumsum()
        return store.write("text", safetensors.numpy.save(arrays), mode=0o600)


def merged(old: dict[str, Passages], new: dict[str, Passages], size: int) -> dict[str, Passages]:
    """A fair sample of each subject's old and new passages, of about `size` bytes."""
    return {
        subject: Passages.of([*old.get(subject, NOTHING), *new.get(subject, NOTHING).sample(size)]).sample(size)
        for subject in sorted(old | new)
    }
