"""Training rows, in a seeded order."""

import itertools
from collections.abc import Iterator

import numpy as np

from nightlab.corpus.store import Tokens


def batches(tokens: Tokens, rows: int, length: int, seed: int) -> Iterator[tuple[Tokens, int]]:
    """Endless (rows, length + 1) batches with their epoch, from 1. An epoch makes every token a target.

    Each epoch keeps the order, so text returns only after all the rest, but cuts the rows at new places.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(-(-len(tokens) // length)) * length
    span, starts = np.arange(length + 1), order[:0]
    for epoch in itertools.count(1):
        starts = np.concatenate([starts, order + rng.integers(length)])
        while len(starts) >= rows:
            yield tokens.take(starts[:rows, None] + span, mode="wrap"), epoch
            starts = starts[rows:]
