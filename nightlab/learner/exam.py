"""Losses on held-out text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from nightlab.learner.learner import Learner
from nightlab.learner.passages import START, Passages, Symbols
from nightlab.learner.reader import Reader

BLOCK = 512  # bytes that count as one observation
Name = TypeVar("Name")


@dataclass(frozen=True)
class Score:
    nats: NDArray[np.float32]  # for each symbol but the first
    is_byte: NDArray[np.bool_]
    requested: set[int]

    @classmethod
    def of(cls, learner: Learner, symbols: Symbols) -> "Score":
        reader = Reader(learner)
        return cls(reader.nats(symbols), symbols[1:] != START, reader.requested)

    @property
    def loss(self) -> float:
        return float(self.nats[self.is_byte].mean())

    @property
    def blocks(self) -> NDArray[np.float64]:
        nats = self.nats[self.is_byte]
        return np.array([each.mean() for each in np.array_split(nats, max(2, len(nats) // BLOCK)) if len(each)], float)


def papers_of(texts: dict[str, Passages], each: int, total: int) -> dict[str, Symbols]:
    """The start of every text: `each` bytes, or less if they would come to more than `total`."""
    size = max(BLOCK, min(each, total // max(1, len(texts))))
    return {subject: text.symbols(0, min(len(text), size + 1)) for subject, text in sorted(texts.items())}


def sit(
    learner: Learner, papers: dict[Name, Symbols], advance: Callable[[int], None] = lambda _: None
) -> dict[Name, Score]:
    scores = {}
    for name, symbols in papers.items():
        scores[name] = Score.of(learner, symbols)
        advance(1)
    return scores


def mean_loss(scores: dict[str, Score]) -> float:
    """Over all their bytes, so that a subject of a few words can't sway it."""
    return float(np.concatenate([score.nats[score.is_byte] for score in scores.values()]).mean())


def standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 0.0
