"""The loop: propose, commit, train, keep or revert, until stopped. It is the same for one worker and for many."""

import math
import time
from contextlib import closing

from nightlab.night.audit import time_for_audit
from nightlab.night.background import staying_awake
from nightlab.night.desk import Desk
from nightlab.night.night import Night
from nightlab.text import note


def run_night(night: Night, experiments: int | None, seconds: float) -> bool:
    """Says whether it was the time that ran out. Enough of it is left for an audit."""
    deadline = time.time() + seconds
    with closing(Desk(night, experiments, deadline)) as desk, staying_awake(), night.crew.cancelling():
        night.publish()
        while True:
            left = math.inf  # the first baseline is always seen through
            if night.runs:
                left = deadline - time.time() - time_for_audit(night.runs, night.crew.size, seconds)
            if has_time := left > night.seconds_for_a_run:
                desk.tend()
            if has_time and night.crew.idle and _start_next(night, desk, may_repeat=experiments != 0):
                continue
            if left <= 0 or not (has_time or night.running):
                note("The hours leave no time for another run.")
                return True
            if night.runs and not night.running and desk.is_done():
                desk.sign_off()
                return False
            if run := night.collect(desk.doing, left):
                desk.settle(run)


def _start_next(night: Night, desk: Desk, may_repeat: bool) -> bool:
    """Gives an idle worker something to run, if there is anything."""
    if night.needs_repeat and (may_repeat or not (night.runs or night.running)):
        night.start_repeat()
    elif night.runs and (edit := desk.next_edit()):
        if untrained := night.start(edit):
            desk.settle(untrained)
    else:
        return False
    return True
