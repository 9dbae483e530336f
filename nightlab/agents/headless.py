"""What claude and codex have in common: a program, its options, and JSON events as output."""

import contextlib
import json
import shlex
import shutil
from typing import Any

from nightlab.agents.agent import Unavailable
from nightlab.errors import LabError
from nightlab.settings import Settings

Event = dict[str, Any]


def find_program(name: str, package: str) -> str:
    if path := shutil.which(name):
        return path
    raise Unavailable(f"`{name}` is not on the PATH. Install it with `npm install -g {package}`.")


def extra_arguments(settings: Settings) -> list[str]:
    try:
        return shlex.split(settings.agent_args)
    except ValueError as error:
        raise LabError(f"agent_args can't be split into arguments: {error}.") from None


def read_events(output: str) -> list[Event]:
    events = []
    for line in output.split("\n"):
        with contextlib.suppress(ValueError):  # the middle of a long output is cut
            events.append(json.loads(line))
    return [event for event in events if isinstance(event, dict)]


def last_event(events: list[Event], kind: str) -> Event:
    return next((event for event in reversed(events) if event.get("type") == kind), {})
