"""What every agent is given, and what it gives back."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Trial:
    description: str
    status: str  # keep, discard, crash, or overtaken: it won late, and runs again
    verdict: str
    val_bpb: float | None
    script: str  # a key for Brief.read_script
    parent: str = ""  # the key of the script that it changed; empty for a baseline
    change: float | None = None  # its score, less the incumbent's level at the time
    proposer: str = ""
    memo: str = ""


@dataclass(frozen=True)
class LastRun:
    description: str
    curve: Sequence[tuple[float, float]]  # (seconds, loss)
    tokens_per_second: float
    memory_gb: float


@dataclass(frozen=True)
class Repair:
    """The agent's own edit, which gave no score."""

    script: bytes
    description: str
    reason: str
    log: str


@dataclass(frozen=True)
class Brief:
    program: str
    script: bytes  # the incumbent train.py
    level: float  # its estimated val_bpb
    noise: float  # the standard deviation of one run's score
    device: str  # cpu, cuda or mps
    conditions: str  # device, context and budget, in words
    trials: Sequence[Trial]  # of this night and of earlier comparable ones, oldest first
    read_script: Callable[[str], bytes]
    notes: Mapping[str, str] = field(default_factory=dict)  # the user's notes/ folder, by file name
    hints: Sequence[str] = ()  # from `nightlab say`, oldest first
    guesses: Sequence[str] = ()  # the knob search's
    last_run: LastRun | None = None
    under_way: Sequence[str] = ()  # descriptions of edits that have no verdict yet
    pending: Sequence[str] = ()  # the keys of the scripts that are running
    rivals: int = 0  # requests for a new edit that were sent just before this one, and have no answer yet
    repair: Repair | None = None


@dataclass(frozen=True)
class Call:
    """One request to an agent, which may be made from any thread."""

    allowance: float = math.inf  # dollars that it may spend
    charge: Callable[[float], None] = lambda dollars: None  # records spending at once; negative for a refund
    dropped: threading.Event = field(default_factory=threading.Event)  # once set, the agent returns within 1 s
    left: Callable[[], float] = lambda: math.inf  # dollars, as of now: other calls may be drawing on them too


@dataclass(frozen=True)
class Proposal:
    script: bytes
    description: str
    memo: str = ""  # what the agent wants its later self to know


class Unavailable(Exception):
    """The agent has nothing now, and may have later."""

    def __init__(self, reason: str, retry_at: float | None = None) -> None:
        super().__init__(reason)
        self.retry_at = retry_at  # the Unix time at which its quota resets, if it said


class Finished(Exception):
    """The agent will propose no more: it has tried everything, or the allowance won't cover another call."""


class Agent(Protocol):
    name: str

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        """Raises LabError if this agent can't work here. Else says what it will do."""

    def propose(self, brief: Brief, call: Call) -> Proposal:
        """Raises Unavailable or Finished."""
