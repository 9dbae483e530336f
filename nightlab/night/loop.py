"""The loop: propose, commit, train, keep or revert, until stopped."""

import math
import time
from contextlib import closing

from nightlab.agents.choice import make_agent
from nightlab.night.audit import FEWEST_SEEDS, SEEDS, audit_seconds
from nightlab.night.background import OutOfTime, interrupted_at, staying_awake, ticking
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
        try:
            while _step(night, desk, deadline - _time_for_audit(night, seconds), may_repeat=experiments != 0):
                pass
        except OutOfTime:
            night.runs = night.ledger.runs(night.tag)  # it can come between any two steps
            note("The hours leave no time for another run.")
            return True
    return False


def _step(night: Night, desk: Desk, deadline: float, may_repeat: bool) -> bool:
    """Makes one run, unless the agent has no more to propose."""
    scored = [run.total_seconds for run in night.runs if run.val_bpb is not None]
    latest_start = deadline - max(*scored[-10:], night.arena.settings.budget)
    is_repeat = may_repeat and night.needs_repeat
    edit = None if is_repeat else desk.next_edit(latest_start)
    if time.monotonic() > latest_start:
        raise OutOfTime
    with interrupted_at(deadline):  # a run that hangs
        if is_repeat:
            night.repeat()
        elif edit:
            desk.settle(night.experiment(edit))
    return is_repeat or edit is not None


def _time_for_audit(night: Night, whole_night: float) -> float:
    """A short night has a smaller one, and none if it would be most of the night."""
    if whole_night == math.inf:
        return 0
    usual, least = (audit_seconds(night.runs, night.script, seeds) for seeds in (SEEDS, FEWEST_SEEDS))
    return usual if usual <= whole_night / 4 else least if least <= 0.7 * whole_night else 0
