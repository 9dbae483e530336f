"""What every agent is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Trial:
    description: str
    status: str
    verdict: str
    val_bpb: float | None
    script: str  # a key for Brief.read_script


@dataclass(frozen=True)
class Brief:
    program: str
    script: bytes  # the incumbent train.py
    val_bpb: float
    device: str  # cpu, cuda or mps
    conditions: str  # device, data and budget, in words
    trials: Sequence[Trial]  # of this night and of earlier comparable ones, oldest first
    read_script: Callable[[str], bytes]


@dataclass(frozen=True)
class Proposal:
    script: bytes
    description: str
    failure: str = ""  # why the agent has nothing to offer


class Agent(Protocol):
    name: str

    def check(self, program: str, script: bytes, device: str) -> str:
        """Raises LabError if this agent can't work here. Else says what it will do."""

    def propose(self, brief: Brief) -> Proposal | None:
        """None once it has nothing left to try."""
