"""`nightlab run` and `audit`, from the lab's lock to the last line printed."""

import contextlib
import math
import signal
import time

from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.audit import FEWEST_SEEDS, SEEDS, audit, audit_seconds
from nightlab.night.background import staying_awake
from nightlab.night.hiring import open_crew
from nightlab.night.loop import run_night
from nightlab.night.morning import Reporter
from nightlab.night.night import Night, open_night
from nightlab.night.opening import check_comparable
from nightlab.night.repository import Repository, restore_command
from nightlab.record.board import Board, describe_audit
from nightlab.record.ledger import Audit, Ledger
from nightlab.record.live import Broadcast
from nightlab.settings import Settings
from nightlab.text import note, say


def run(
    lab: Lab, settings: Settings, tag: str | None, origin: str | None, experiments: int | None, hours: float | None
) -> None:
    deadline = math.inf if hours is None else time.time() + 3600 * hours  # the wall clock runs on in a suspend
    _outlast_the_terminal()
    with open_night(lab, settings, tag, origin) as night:
        try:
            if run_night(night, experiments, deadline - time.time()) and _has_gained(night):
                _audit_in_time(night, deadline)
        except KeyboardInterrupt:  # how a night without limits ends
            if not night.runs:
                raise
        except LabError:
            if night.runs:
                with contextlib.suppress(LabError, OSError):  # the first error is the one to report
                    _sum_up(night)
            raise
        _sum_up(night)


def _sum_up(night: Night) -> None:
    night.runs = night.ledger.runs(night.tag)  # an interruption can come between any two steps
    night.publish()
    say("\n" + Board.of_night(night.ledger, night.tag).as_text() + "\n")
    if page := night.reporter.finish():
        say(f"The report: {page}")
    best, git = night.incumbent, night.git
    if _has_gained(night) and best.commit not in [each.commit for each in night.ledger.audits(night.tag)]:
        minutes = math.ceil(audit_seconds(night.runs, SEEDS, night.crew.size) / 60)
        say(
            f"To test the gain on fresh seeds and unseen text, in about {minutes} min: nightlab audit --tag {night.tag}"
        )
    committed, working = git.script_in("HEAD"), git.store(night.lab.script.read_bytes())
    if best.script not in (committed, working):
        is_saved = working == committed or any(run.script == working for run in night.runs)
        warning = "" if is_saved else ", in place of your uncommitted changes"
        say(f"To adopt the last kept train.py{warning}: {restore_command(best.commit)}")


def audit_night(lab: Lab, settings: Settings, tag: str | None, seeds: int) -> Audit:
    """Under the night's own budget, data and device, whatever the settings are now."""
    _outlast_the_terminal()
    with lab.held(), Ledger(lab.ledger) as ledger, staying_awake():
        night = ledger.night(tag)
        git, runs = Repository(lab.root), ledger.runs(night.tag)
        settings = settings.model_copy(update=night.settings)
        with open_crew(settings, lab, night.fingerprint["device"]) as (arena, crew):
            check_comparable(night, arena)
            note(arena.describe_sandbox())
            minutes = math.ceil(audit_seconds(runs, seeds, crew.size) / 60)
            note(f"Auditing night {night.tag} on {seeds} seeds each, in about {minutes} min.")
            result = audit(runs, git, crew, Broadcast(lab, night.tag, crew.training), seeds)
        ledger.add_audit(night.tag, result)
        Reporter(lab, git, ledger, night.tag).finish()
        return result


def _has_gained(night: Night) -> bool:
    return night.incumbent.script != night.runs[0].script


def _audit_in_time(night: Night, deadline: float) -> None:
    if time.time() + audit_seconds(night.runs, FEWEST_SEEDS, night.crew.size) / 2 > deadline:
        note("The hours were too few for an audit.")
        return
    try:
        with staying_awake():
            result = audit(night.runs, night.git, night.crew, night.broadcast, SEEDS, deadline)
    except LabError as error:
        note(str(error))
        return
    night.ledger.add_audit(night.tag, result)
    note(describe_audit(result))


def _outlast_the_terminal() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
