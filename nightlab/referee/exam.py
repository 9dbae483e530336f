"""Held-out text as rows, and the checked questions that can be put to a model about them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from nightlab.corpus.store import Tokens
from nightlab.referee.outcome import Foul

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


class Player(Protocol):
    """A model, in this process or in another."""

    def nats(self, batch: Tokens) -> NDArray[np.float32]:
        """For rows of T + 1 tokens, the loss on each of the last T given those before it."""

    def logits(self, rows: Indices, columns: Indices) -> NDArray[np.float32]:
        """The raw logits at these positions of the last batch."""


@dataclass(frozen=True)
class Exam:
    tokens: Tokens  # begins with BOS
    token_bytes: Indices
    unigram_counts: Indices
    context: int

    def batches(self, size: int, rng: np.random.Generator) -> Tokens:
        """(batch, row, context + 1), with every token a target once. Padding is BOS, which weighs nothing."""
        rows = -(-(len(self.tokens) - 1) // self.context)
        padded = np.full(-(-rows // size) * size * self.context + 1, self.tokens[0])
        padded[: len(self.tokens)] = self.tokens
        cut = np.lib.stride_tricks.sliding_window_view(padded, self.context + 1)[:: self.context].copy()
        rng.shuffle(cut[:rows])  # so that no row stands beside its own continuation
        return cut.reshape(-1, size, self.context + 1)

    def bytes_of_targets(self, batch: Tokens) -> Indices:
        return self.token_bytes[batch[..., 1:]]

    def ask(self, player: Player, batch: Tokens, rows: Indices, columns: Indices) -> tuple[Floats, Floats]:
        """The player's nats, and its log-probabilities at positions that it learns only after answering."""
        claimed = player.nats(batch).astype(np.float64)
        if claimed.shape != batch[:, 1:].shape:
            raise Foul(f"It gave losses of shape {claimed.shape}, not {batch[:, 1:].shape}.")
        is_scored = self.bytes_of_targets(batch) > 0
        claimed = np.where(is_scored, claimed, 0)
        logits = player.logits(rows, columns).astype(np.float64)
        if logits.shape != (len(rows), len(self.token_bytes)):
            raise Foul(f"It gave logits of shape {logits.shape}, not {(len(rows), len(self.token_bytes))}.")
        peak = logits.max(-1, keepdims=True)
        if not (np.isfinite(claimed).all() and np.isfinite(peak).all()):
            raise Foul("The model's logits hold NaN or infinity, or rule out a token that occurs.")
        log_probabilities = logits - peak - np.log(np.exp(logits - peak).sum(-1, keepdims=True))
        recomputed = -log_probabilities[np.arange(len(rows)), batch[rows, columns + 1]]
        error = np.where(is_scored[rows, columns], abs(claimed[rows, columns] - recomputed), 0)
        if claimed.min() < -1e-4 or (error > 2e-4 + 1e-5 * (abs(peak[:, 0]) + recomputed)).any():
            raise Foul(
                "The losses that it reported don't follow from its logits. "
                "Leave `prepare` and torch's loss functions as they are."
            )
        return claimed, log_probabilities
