"""Training rows, in a seeded order."""

import numpy as np

from nightlab.corpus.store import Tokens


class Rows:
    """Endless rows of length + 1 tokens. An epoch makes every token a target.

    Each epoch keeps the order, so text returns only after all the rest, but cuts the rows at new places.
    """

    def __init__(self, tokens: Tokens, length: int, seed: int) -> None:
        self._tokens, self._length, self._rng = tokens, length, np.random.default_rng(seed)
        self._order = self._rng.permutation(-(-len(tokens) // length)) * length
        self._span, self._starts, self._epoch = np.arange(length + 1), self._order[:0], 0

    def take(self, count: int) -> tuple[Tokens, int]:
        """The next batch, and its epoch, from 1."""
        while len(self._starts) < count:
            self._starts = np.concatenate([self._starts, self._order + self._rng.integers(self._length)])
            self._epoch += 1
        starts, self._starts = self._starts[:count], self._starts[count:]
        return self._tokens.take(starts[:, None] + self._span, mode="wrap"), self._epoch
