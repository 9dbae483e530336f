"""What a running night is doing this second, as a file for `watch` to read."""

import json
from dataclasses import asdict, dataclass

from nightlab.lab import Lab


@dataclass(frozen=True)
class Training:
    description: str
    stage: str  # starting, training or scoring
    seconds: float
    budget: float
    curve: list[tuple[float, float]]


@dataclass(frozen=True)
class Live:
    tag: str
    training: Training | None
    agent: str


def write_live(lab: Lab, live: Live) -> None:
    """Not synced: it is rewritten in a second."""
    partial = lab.live.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(live)))
    partial.replace(lab.live)


def read_live(lab: Lab) -> Live | None:
    """None until the lab's holder has written one."""
    try:
        found = json.loads(lab.live.read_text())
    except FileNotFoundError:
        return None
    return Live(found["tag"], found["training"] and Training(**found["training"]), found["agent"])
