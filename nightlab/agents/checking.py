"""Which failures are reported before the first run, and which are waited out."""

from collections.abc import Callable

from nightlab.agents.agent import Finished, Unavailable
from nightlab.errors import LabError

CHECK_SECONDS = 120


class Busy(Unavailable):
    """A rate limit or an outage, which passes with no help from the user."""


class OutOfMoney(LabError):
    """A mistake in a new night, and the agent's end in one that resumes."""


def is_passing(status: int | None) -> bool:
    return status is not None and (status in (408, 409, 429) or status >= 500)


def checked(name: str, trial: Callable[[], object], plan: str) -> str:
    try:
        trial()
    except Busy as error:
        return f"{plan} It is busy now, and will be tried again: {error}"
    except Finished as error:
        raise OutOfMoney(f"The agent {name} has too little to spend. {error}") from None
    except Unavailable as error:
        raise LabError(f"The agent {name} can't work here. {error}") from None
    return plan
