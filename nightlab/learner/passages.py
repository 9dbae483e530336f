"""Text as passages that are known by their content, so that moving or editing a file changes few of them."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

START = 256  # an input that says that a text begins; it is never predicted
SHORTEST, LONGEST = 512, 4096  # bytes
Symbols = NDArray[np.int64]  # bytes, and START

ENTRY = np.dtype([("key", "<u8"), ("offset", "<i8"), ("length", "<i8"), ("opens", "?")])


def cut(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts after white space that the 32 bytes up to it choose. Where the blocks end has no effect."""
    text = b""
    for block in blocks:
        text, start = text + block, 0
        for end in [*_cut_points(text), len(text) + 1]:
            while end - start > LONGEST:
                yield text[start : (start := start + LONGEST)]
            if end - start >= SHORTEST and end <= len(text):
                yield text[start : (start := end)]
        text = text[start:]
    if text:
        yield text


def _cut_points(text: bytes) -> list[int]:
    if len(text) < SHORTEST:
        return []
    ends = 32 + np.flatnonzero(np.frombuffer(text, np.uint8, offset=31) <= ord(" "))
    words = np.ndarray(len(text) - 7, "<u8", text, strides=1)
    mixed = np.zeros(len(ends), np.uint64)
    for back in (32, 24, 16, 8):
        mixed = (mixed ^ mixed >> np.uint64(32) ^ words[ends - back]) * np.uint64(0x9E3779B97F4A7C15)
    chosen: list[int] = ends[mixed >> np.uint64(56) == 1].tolist()
    return chosen


def key_of(passage: bytes) -> int:
    return int.from_bytes(hashlib.sha256(passage).digest()[:8])


@dataclass(frozen=True)
class Passages:
    entries: NDArray[Any]  # of ENTRY; a passage that `opens` does not follow from the one before it
    data: NDArray[np.uint8]

    @classmethod
    def of(cls, passages: Iterable[bytes]) -> "Passages":
        """Each on its own."""
        texts = list(passages)
        entries = np.array([(key_of(text), 0, len(text), True) for text in texts], ENTRY)
        entries["offset"] = entries["length"].cumsum() - entries["length"]
        return cls(entries, np.frombuffer(b"".join(texts), np.uint8))

    def __iter__(self) -> Iterator[bytes]:
        return (self.data[offset : offset + length].tobytes() for _, offset, length, _ in self.entries.tolist())

    def __len__(self) -> int:
        """In symbols."""
        return int(self.ends[-1]) if len(self.entries) else 0

    @property
    def keys(self) -> NDArray[np.uint64]:
        return self.entries["key"]

    @cached_property
    def ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.entries["length"] + self.entries["opens"])

    def only(self, is_kept: NDArray[np.bool_]) -> "Passages":
        entries = self.entries[is_kept]
        entries["opens"] |= np.diff(np.flatnonzero(is_kept), prepend=-2) > 1
        return Passages(entries, self.data)

    def without(self, keys: NDArray[np.uint64]) -> "Passages":
        """`keys` is sorted."""
        return self.only(keys.searchsorted(self.keys) == keys.searchsorted(self.keys, "right"))

    def isolating(self, pieces: Iterable[bytes]) -> "Passages":
        """Makes each piece a passage wherever it is only part of one, as the end of a file is once that has grown."""
        entries = self.entries
        for piece in pieces:
            if not len(entries) or key_of(piece) in entries["key"]:
                continue
            span = int(entries["offset"][0]), int(entries["offset"][-1] + entries["length"][-1])
            if found := re.compile(re.escape(piece)).search(self.data.data, *span):
                index = entries["offset"].searchsorted(found.start(), "right") - 1
                _, offset, length, opens = entries[index].tolist()
                if found.end() <= offset + length:
                    edges = pairwise(sorted({offset, *found.span(), offset + length}))
                    parts = [(key_of(self.data[a:b].tobytes()), a, b - a, opens and a == offset) for a, b in edges]
                    entries = np.concatenate([entries[:index], np.array(parts, ENTRY), entries[index + 1 :]])
        return Passages(entries, self.data)

    def sample(self, size: int) -> "Passages":
        """The distinct passages with the lowest keys, until they reach `size` bytes: fair, and the same every time."""
        order = np.unique(self.keys, return_index=True)[1]
        lengths, is_kept = self.entries["length"][order], np.zeros(len(self.entries), bool)
        is_kept[order[lengths.cumsum() - lengths < size]] = True
        return self.only(is_kept)

    def symbols(self, start: int, count: int) -> Symbols:
        """After the last passage comes the first again."""
        pieces = [np.zeros(0, np.int64)]
        while count > 0:
            index = self.ends.searchsorted(start := start % len(self), "right")
            _, offset, length, opens = self.entries[index].tolist()
            whole = np.concatenate([np.full(int(opens), START), self.data[offset : offset + length]])
            pieces.append(whole[start - self.ends[index] :][:count])
            start, count = start + len(pieces[-1]), count - len(pieces[-1])
        return np.concatenate(pieces)


def keys_in(texts: Iterable[Passages]) -> NDArray[np.uint64]:
    return np.sort(np.concatenate([np.zeros(0, np.uint64), *(text.keys for text in texts)]))


NOTHING = Passages.of([])
