"""The rate and the context follow the held-out loss, since a schedule would have to assume an end."""

import numpy as np

from nightlab.learner.exam import Score, standard_error
from nightlab.learner.learner import Learner
from nightlab.learner.passages import Symbols
from nightlab.learner.state import State

CHECKS_COMPARED = 8
IMPROVING, STALLED, AFTER_A_JUMP = 1.05, 0.98, 1.5  # factors on the rate
JUMP = 0.1  # nats
SLOWEST, SLOWEST_FOR_NEWS = 0.05, 0.4
CONTEXT_GAIN = 0.015  # nats


def steer(state: State, loss: float) -> None:
    """Sets the pace from a check, which is on the same text as those before it."""
    control = state.control
    checks, was_pending = [*control.checks, loss][-CHECKS_COMPARED:], control.is_jump_pending
    control.is_jump_pending = not was_pending and len(checks) > 1 and loss > checks[-2] + JUMP
    if was_pending and loss > checks[-3] + JUMP:
        state.pace, checks = state.pace * AFTER_A_JUMP, [loss]
    elif len(checks) == CHECKS_COMPARED:
        gains = -np.diff(checks)
        state.pace *= IMPROVING if gains.mean() > 2 * standard_error(gains) else STALLED
    state.pace, control.checks = min(1, max(SLOWEST, state.pace)), checks


def welcome_news(state: State) -> None:
    """A rate that has died down on old subjects would take megabytes to recover for a new one."""
    state.pace = max(state.pace, SLOWEST_FOR_NEWS)


def far_gain(learner: Learner, papers: dict[str, Symbols], scores: dict[str, Score]) -> float:
    """How much better the same bytes are predicted in a window's last quarter than in its third."""
    context, gains = learner.state.context, [np.zeros(0, np.float32)]
    for subject, symbols in papers.items():
        if len(symbols) > context:
            shift, score = context // 4, scores[subject]
            is_far = score.is_byte & (np.arange(len(score.nats)) % context >= context - shift)
            gains.append((Score.of(learner, symbols[shift:]).nats - score.nats[shift:])[is_far[shift:]])
    return float(sum(map(np.sum, gains))) / max(1, sum(map(len, gains)))


def lengthen(state: State) -> None:
    if state.control.far_gain >= CONTEXT_GAIN:
        state.context = min(state.context + 1, state.recipe.context_end)


def back_off(state: State, diverged: State) -> None:
    """Makes a state that has been restored more careful than the one that diverged."""
    state.pace = max(SLOWEST, min(state.pace, diverged.pace) / 2)
    state.context = max(16, min(state.context, diverged.context) * 3 // 4)
    state.control.checks, state.control.is_jump_pending = [], False
