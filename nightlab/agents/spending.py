"""Money: the worst case is charged before a request, so that no interruption can leave spending uncounted."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace

from nightlab.agents.agent import Call, Finished
from nightlab.settings import Settings

_RESERVING = threading.Lock()  # or two calls could each count on the same dollars


def reserve(call: Call, worst: float) -> Callable[[float], None]:
    """Returns the function to call with what was really spent. If it never is, the worst case stands."""
    held = worst if math.isfinite(call.allowance) else 0.0
    with _RESERVING:
        require(replace(call, allowance=min(call.allowance, call.left())), worst)
        if held:
            call.charge(held)

    def settle(spent: float) -> None:
        if spent != held:
            call.charge(spent - held)

    return settle


def require(call: Call, worst: float) -> None:
    if worst > call.allowance:
        raise Finished(f"max_cost leaves ${max(call.allowance, 0):.4g}, and a call may cost ${worst:.4g}.")


def cost_of(settings: Settings, read: int, written: int) -> float:
    return (read * (settings.input_price or 0) + written * (settings.output_price or 0)) / 1e6
