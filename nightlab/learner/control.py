"""The rate and the context follow the held-out loss, since a schedule would have to assume an end."""

from collections.abc import Iterable

import numpy as np

from nightlab.learner.exam import Score, standard_error
from nightlab.learner.state import State

CHECKS_COMPARED = 8
IMPROVING, STALLED, AFTER_A_JUMP = 1.05, 0.98, 1.5  # factors on the rate
JUMP = 0.1  # nats
SLOWEST = 0.05
CONTEXT_GAIN = 0.015  # nats


def steer(state: State, blocks: list[float]) -> None:
    """Sets the pace from a check: the loss on each block of the same text as the checks before."""
    control = state.control
    checks = control.checks = [*control.checks, blocks][-CHECKS_COMPARED:]
    means, was_pending = np.mean(checks, axis=1), control.is_jump_pending
    control.is_jump_pending = bool(not was_pending and len(checks) > 1 and means[-1] > means[-2] + JUMP)
    if was_pending and means[-1] > means[-3] + JUMP:
        state.pace, control.checks = state.pace * AFTER_A_JUMP, [blocks]
    elif len(checks) == CHECKS_COMPARED:
        earlier, later = np.split(np.array(checks), 2)
        gains = earlier.mean(0) - later.mean(0)
        state.pace *= IMPROVING if gains.mean() > 2 * standard_error(gains) else STALLED
    state.pace = min(1, max(SLOWEST, state.pace))


def is_context_useful(scores: Iterable[Score], context: int) -> bool:
    """Whether a window's last quarter is predicted better than its third."""
    quarters = [(np.arange(len(each.nats)) % context * 4 // context, each) for each in scores]
    third, last = (
        np.concatenate([each.nats[each.is_byte & (quarter == wanted)] for quarter, each in quarters])
        for wanted in (2, 3)
    )
    return bool(len(third) and len(last) and third.mean() - last.mean() >= CONTEXT_GAIN)


def lengthen(state: State) -> None:
    if state.control.is_context_useful:
        state.context = min(state.context + 1, state.recipe.context_end)


def back_off(state: State, diverged: State) -> None:
    """Makes a state that has been restored more careful than the one that diverged."""
    state.pace = max(SLOWEST, min(state.pace, diverged.pace) / 2)
    state.context = max(16, min(state.context, diverged.context) * 3 // 4)
    state.control.checks, state.control.is_jump_pending = [], False
