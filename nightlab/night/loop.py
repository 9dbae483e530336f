"""The loop: propose, commit, train, keep or revert, until stopped."""

import math
import time
from contextlib import closing

from nightlab.agents.choice import make_agent
from nightlab.night.audit import FEWEST_SEEDS, SEEDS, audit_seconds
from nightlab.night.background import staying_awake, ticking
from nightlab.night.briefing import workshop_of
from nightlab.night.desk import Desk
from nightlab.night.night import Night
from nightlab.record.live import Live, write_live
from nightlab.text import note


def run_night(night: Night, experiments: int | None, seconds: float) -> bool:
    """Says whether it was the time that ran out. Enough of it is left for an audit."""
    deadline = time.monotonic() + seconds
    agent = make_agent(night.arena.settings, workshop_of(night))
    if agent.name != "search":
        night.arena.require_sandbox()
    desk = Desk(night, agent, experiments, deadline)
    note(f"agent: {agent.name}. {desk.check()}")

    def tick() -> None:
        if night.runs:
            desk.tend()
        write_live(night.lab, Live(night.tag, night.measurer.training(), f"{agent.name}: {desk.doing}"))

    with closing(desk), staying_awake(), ticking(tick):
        night.begin()
        while time.monotonic() < (latest_start := deadline - _time_needed(night, seconds)):
            if night.needs_repeat and experiments != 0:
                night.repeat()
            elif edit := desk.next_edit(latest_start):
                desk.settle(night.experiment(edit))
            else:
                break
    return time.monotonic() >= latest_start


def _time_needed(night: Night, whole_night: float) -> float:
    """For one more run, and then the audit: a smaller one in a short night, and none if it would be most of it."""
    if whole_night == math.inf:
        return 0
    slowest = max(run.total_seconds for run in night.runs[-10:])
    usual, least = (audit_seconds(night.runs, night.script, seeds) for seeds in (SEEDS, FEWEST_SEEDS))
    audit = usual if usual <= whole_night / 4 else least if least <= 0.7 * whole_night else 0
    return max(slowest, night.arena.settings.budget) + audit
