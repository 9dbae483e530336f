"""Has the next edit ready when the device is: asks the agent ahead, and lets `search` fill in."""

import math
import threading
import time
from collections import deque
from concurrent.futures import wait
from dataclasses import replace
from functools import partial

from nightlab.agents.agent import Agent, Brief, Call, Finished, Proposal, Unavailable
from nightlab.agents.checking import Busy, OutOfMoney
from nightlab.agents.search import SearchAgent
from nightlab.errors import LabError
from nightlab.night.briefing import brief_of
from nightlab.night.night import Night
from nightlab.night.request import Request
from nightlab.record.ledger import Edit, Run
from nightlab.text import note, one_line

FILLING_IN = "search, filling in"
MAX_REPAIRS = 2
LONGEST_PAUSE, LONGEST_QUOTA_WAIT = 300, 3600  # seconds
SHORT_WAIT = 10  # seconds; no run is put in to fill less
WASTED_EDITS = 3  # in a row, before the agent is treated as down
# A night that only --experiments can end gives up after this many failures in a row: about a minute, and an hour.
PATIENCE_AT_FIRST, PATIENCE = 7, 20


class Desk:
    def __init__(self, night: Night, agent: Agent, quota: int | None, deadline: float) -> None:
        self._night, self._agent, self._quota, self._deadline = night, agent, quota, deadline
        self._search = agent if isinstance(agent, SearchAgent) else SearchAgent(night.arena.settings.seed)
        self._lock = threading.RLock()  # `tend` is called from two threads
        self._request: Request | None = None
        self._under_way: Edit | None = night.ledger.interrupted(night.tag)
        self._crashed: deque[Run] = deque()
        self._failures, self._wasted, self._retry_at, self._complaint = 0, 0, 0.0, ""
        self._thinking_seconds: float | None = None
        self._patience, self._is_finished = PATIENCE_AT_FIRST, False
        own = [run for run in night.runs if run.proposer == agent.name]
        if own and agent is not self._search and not (self._under_way and self._under_way.repairs):
            self._queue_repair(own[-1])  # in case the night was stopped before its repair

    def check(self) -> str:
        night = self._night
        try:
            return self._agent.check(night.program, night.script, night.arena.device.kind, self._call())
        except OutOfMoney as error:
            if not night.runs:
                raise
            self._is_finished = True
            return str(error)

    @property
    def doing(self) -> str:
        if (request := self._request) is None:
            pause = self._retry_at - time.time()
            return f"to be asked again in {pause:.0f} s: {self._complaint}" if pause > 0 else "idle"
        if request.answer.done() and not request.answer.exception():
            return f"next: {request.answer.result().description}"
        task = f"repairing {request.crashed.description}" if request.crashed else "thinking"
        return f"{task}, for {request.age:.0f} s"

    def next_edit(self, latest_start: float) -> Edit | None:
        """None when the night is over. `latest_start` is on the monotonic clock."""
        idle_since = time.monotonic()
        while time.monotonic() < latest_start:
            with self._lock:
                if self._under_way:
                    self._under_way = self._carried_over(self._under_way)
                self._under_way = self._under_way or self._take()
                self.tend()
                if self._under_way:
                    return self._under_way
                if self._is_done():
                    if not self._is_owed_more():
                        note(f"{self._agent.name} has made its {self._quota} proposals. For more, raise --experiments.")
                    return None
                if self._should_fill_in(time.monotonic() - idle_since) and (edit := self._ask_search(FILLING_IN)):
                    self._under_way = edit
                    return edit
                answers = [self._request.answer] if self._request else []
            wait(answers, timeout=1) if answers else time.sleep(0.2)
        return None

    def settle(self, run: Run) -> None:
        """Takes note of a verdict."""
        with self._lock:
            self._under_way = None
            if run.proposer != self._agent.name or self._agent is self._search:
                return
            self._wasted = 0 if run.total_seconds else self._wasted + 1
            if self._wasted >= WASTED_EDITS:
                self._pause(self._wasted - WASTED_EDITS, f"Its last {self._wasted} edits were not worth training.")
            self._queue_repair(run)

    def tend(self) -> None:
        """Keeps one fresh request open, for as long as the agent has work to do."""
        with self._lock:
            if (request := self._request) and self._is_outdated(request.brief):
                note(f"The brief or the hints have changed, so {self._agent.name} is asked afresh.")
                self._drop()
            elif request and request.answer.done() and (error := request.answer.exception()):
                self._fail(error)
            is_due = self._request is None and time.time() >= self._retry_at and not self._is_finished
            if is_due and self._agent is not self._search and (self._crashed or self._is_owed_more()):
                self._ask()

    def close(self) -> None:
        with self._lock:
            self._is_finished = True
            self._drop()

    def _is_outdated(self, brief: Brief) -> bool:
        return (brief.program, brief.hints) != (self._night.program, self._night.ledger.hints(self._night.tag))

    def _ask(self) -> None:
        night, crashed = self._night, self._crashed[0] if self._crashed else None
        brief = brief_of(night, crashed, [self._under_way.description] if self._under_way else [])
        base = night.git.read(crashed.parent) if crashed else brief.script
        brief = replace(brief, guesses=self._search.guesses(brief))
        self._request = Request(self._agent, brief, self._call(), base, crashed)

    def _call(self) -> Call:
        ledger, tag, most = self._night.ledger, self._night.tag, self._night.arena.settings.max_cost
        return Call((most or math.inf) - ledger.spent(tag), partial(ledger.charge, tag))

    def _drop(self) -> None:
        if self._request:
            self._request.drop()
        self._request = None

    def _take(self) -> Edit | None:
        if self._agent is self._search:
            edit = self._ask_search(self._agent.name) if self._is_owed_more() else None
            self._is_finished = edit is None
            return edit
        self.tend()
        request = self._request
        if request is None or not request.answer.done() or request.answer.exception():
            return None
        self._request, self._failures, self._thinking_seconds = None, 0, request.seconds
        self._patience = PATIENCE
        proposal = request.answer.result()
        edit = _edit(self._agent.name, proposal, request.base)
        if crashed := request.crashed:
            self._crashed.popleft()
            if proposal.script in (request.base, self._night.git.read(crashed.script)):  # it gave the idea up
                return None
            is_new = proposal.description not in crashed.description
            description = f"{crashed.description}; repair: {proposal.description}" if is_new else crashed.description
            edit = replace(edit, description=description, repairs=crashed.id)
        return self._carried_over(edit)

    def _carried_over(self, edit: Edit) -> Edit | None:
        """The same change, made to the incumbent as it is now."""
        incumbent = self._night.script
        merged = self._night.git.merge(edit.base, incumbent, edit.script)
        if merged is None:
            note(f"'{one_line(edit.description, 80)}' clashes with what has been kept since, and is dropped.")
        return None if merged is None else replace(edit, script=merged, base=incumbent)

    def _ask_search(self, proposer: str) -> Edit | None:
        brief = brief_of(self._night)
        try:
            return _edit(proposer, self._search.propose(brief, Call()), brief.script)
        except Finished as why:
            if self._agent is self._search:
                note(f"search stops: {why}")
            return None

    def _fail(self, error: BaseException) -> None:
        self._request = None
        if isinstance(error, Finished):
            note(f"{self._agent.name} stops: {error}")
            self._is_finished = True
            return
        if isinstance(error, Busy):  # it is set up right
            self._patience = PATIENCE
        self._pause(self._failures, str(error) or repr(error))
        if isinstance(error, Unavailable) and error.retry_at:
            self._retry_at = max(self._retry_at, min(error.retry_at, time.time() + LONGEST_QUOTA_WAIT))
        self._failures += self._retry_at <= time.time() + LONGEST_PAUSE  # waiting for a quota is no failure
        note(f"{self._agent.name} is {self.doing}")

    def _pause(self, setbacks: int, complaint: str) -> None:
        self._retry_at, self._complaint = time.time() + min(2**setbacks, LONGEST_PAUSE), one_line(complaint)

    def _is_owed_more(self) -> bool:
        made: list[Run | Edit] = [run for run in self._night.runs if run.status != "disturbed"]
        made += [self._under_way] if self._under_way else []
        count = sum(each.proposer == self._agent.name and each.repairs is None for each in made)
        return self._quota is None or count < self._quota

    def _is_done(self) -> bool:
        has_deadline = self._deadline < math.inf
        if self._failures and not self._is_owed_more():  # a last repair is not worth waiting for
            return True
        if self._failures >= self._patience and self._quota is not None and not has_deadline:
            raise LabError(f"{self._agent.name} has failed {self._failures} times in a row: {self._complaint}")
        if self._is_finished:  # hours that are left after the money has run out go to `search`
            return self._agent is self._search or not has_deadline or not self._is_owed_more()
        return not (self._request or self._crashed or self._is_owed_more())

    def _should_fill_in(self, idle_seconds: float) -> bool:
        if self._request is None:
            return True
        night, age = self._night, self._request.age
        whole_run = max(night.arena.settings.budget, night.incumbent.total_seconds)
        expected_wait = (self._thinking_seconds or 0) - age
        return max(age, idle_seconds) > whole_run or expected_wait > max(SHORT_WAIT, whole_run / 10)

    def _queue_repair(self, run: Run) -> None:
        if run.status == "crash" and self._repairs_behind(run) < MAX_REPAIRS:
            self._crashed.append(run)

    def _repairs_behind(self, run: Run) -> int:
        earlier = next((each for each in reversed(self._night.runs) if each.id == run.repairs), None)
        return 1 + self._repairs_behind(earlier) if earlier else 0


def _edit(proposer: str, proposal: Proposal, base: bytes) -> Edit:
    return Edit(proposer, proposal.script, base, one_line(proposal.description), one_line(proposal.memo, 1000))
