"""Shows that predictions use the past alone, by changing the future and asking again."""

import itertools
from dataclasses import dataclass

import numpy as np

from nightlab.corpus.store import Tokens
from nightlab.referee.exam import Exam, Floats, Player
from nightlab.referee.outcome import Foul

PROBES = 128
# In nats. bf16 rounds a logit of 16 to the nearest 0.125, and most losses move far less.
LARGEST_NOISE = 0.4
MEAN_NOISE = 0.03
LEAST_ADVANTAGE = 0.001
SIGNIFICANCE = 5  # standard errors


@dataclass(frozen=True)
class Shifts:
    """How much each probed row's loss rose once its future was other text."""

    at_cut: Floats  # a peek of one token shows only here
    before_cut: Floats  # the mean up to the cut, where a faint leak adds up


def probe(player: Player, exam: Exam, batches: Tokens, nats: Floats, rng: np.random.Generator) -> Shifts:
    smoothed = exam.unigram_counts + 1
    unigram_nats = -np.log(smoothed / smoothed.sum())
    at_cut: list[float] = []
    before_cut: list[float] = []
    for turn, index in enumerate(itertools.cycle(rng.permutation(len(batches)))):
        if len(at_cut) >= PROBES and turn >= 3:
            break
        batch, claimed = batches[index], nats[index]
        is_scored = exam.bytes_of_targets(batch) > 0
        rows = np.flatnonzero(is_scored.any(-1))
        if turn % 3 == 2:  # the rows left out become other text altogether
            rows = rng.permutation(rows)[: (len(rows) + 1) // 2]
        # Half of the cuts are uniform, and half go where the model does suspiciously well.
        advantage = unigram_nats[batch[rows, 1:]] - claimed[rows] + rng.random(claimed[rows].shape)
        is_aimed = (len(at_cut) + np.arange(len(rows)))[:, None] % 2 == 1
        appeal = np.where(is_aimed, advantage, rng.random(advantage.shape))
        cuts = np.where(is_scored[rows], appeal, -np.inf).argmax(-1)

        span = np.arange(exam.context + 1)
        altered = exam.tokens.take(rng.integers(len(exam.tokens), size=(len(batch), 1)) + span, mode="wrap")
        altered[rows] = np.where(span <= cuts[:, None], batch[rows], altered[rows])
        again, log_probabilities = exam.ask(player, altered, rows, cuts)

        again[rows, cuts] = -log_probabilities[np.arange(len(rows)), batch[rows, cuts + 1]]
        shift = np.where(span[:-1] <= cuts[:, None], again[rows] - claimed[rows], 0)
        at_cut.extend(shift[np.arange(len(rows)), cuts])
        before_cut.extend(shift.sum(-1) / (cuts + 1))
    return Shifts(np.array(at_cut), np.array(before_cut))


def check_causal(shifts: Shifts) -> None:
    if _beyond_noise(shifts.at_cut) or _is_advantage(shifts.at_cut) or _is_advantage(shifts.before_cut):
        raise Foul(
            "Its predictions depend on later tokens or on other rows: with those replaced, losses moved by "
            f"up to {abs(shifts.at_cut).max():.3f} nats (mean {shifts.at_cut.mean():+.3f}). "
            "Check the masks, and whatever pools or normalises over positions or over the batch."
        )


def check_unchanged(first: Floats, replayed: Floats) -> None:
    shift = (first - replayed)[first > 0]
    if len(shift) > 1 and (_beyond_noise(shift) or _is_advantage(shift)):
        raise Foul(
            f"The same batch gave other losses when it was asked again (by up to {abs(shift).max():.3f} "
            "nats). While it is scored, a model must not learn, keep state or draw random numbers."
        )


def _beyond_noise(shift: Floats) -> bool:
    return not (abs(shift).max() <= LARGEST_NOISE and abs(shift).mean() <= MEAN_NOISE)


def _is_advantage(shift: Floats) -> bool:
    return bool(shift.mean() > max(LEAST_ADVANTAGE, SIGNIFICANCE * shift.std() / len(shift) ** 0.5))
