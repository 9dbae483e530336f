"""Has the next edit ready when a worker is: asks the agent ahead, and lets `search` fill in."""

import math
import time
from dataclasses import replace

from nightlab.agents.agent import Call, Finished, Proposal
from nightlab.agents.checking import OutOfMoney
from nightlab.agents.choice import make_agent, shares_device
from nightlab.agents.search import SearchAgent
from nightlab.errors import LabError
from nightlab.night.briefing import Program, brief_of, workshop_of
from nightlab.night.night import Night
from nightlab.night.purse import Purse
from nightlab.night.request import Request, drop_all
from nightlab.night.setbacks import Setbacks
from nightlab.record.ledger import ROWS, Edit, Run
from nightlab.text import note, one_line

FILLING_IN = "search, filling in"
MAX_REPAIRS = 2
MOST_REQUESTS = 64  # open at a time
SHORT_WAIT = 10  # seconds; no run is put in to fill less


class Desk:
    def __init__(self, night: Night, quota: int | None, deadline: float) -> None:
        self._night, self._quota, self._deadline = night, quota, deadline
        self._program = Program(night.lab)
        self._agent = agent = make_agent(night.arena.settings, workshop_of(night))
        self._search = agent if isinstance(agent, SearchAgent) else SearchAgent(night.arena.settings.seed)
        self._requests: list[Request] = []  # oldest first, answered or not
        self._crashed: list[Run] = []
        self._purse, self._setbacks = Purse(night.ledger, night.tag, night.arena.settings.max_cost), Setbacks()
        self._thinking_seconds, self._idle_since = 0.0, math.inf  # that its last answer took; of a worker
        self._affordable, self._is_finished, self._why_search_ended = MOST_REQUESTS, False, ""
        self._takes_turns = agent is not self._search and shares_device(night.arena.settings)
        if agent is not self._search:
            night.arena.require_sandbox()
            own = [run for run in night.runs if run.proposer == agent.name and run.status in ROWS]
            repaired = {each.repairs for each in own} | {each.repairs for each in night.under_way}
            for run in own[-max(1, night.crew.size) :]:  # in case the night was stopped before their repairs
                if run.id not in repaired:
                    self._queue_repair(run)
        note(f"agent: {agent.name}. {self._check()}")
        if self._takes_turns:
            note("It shares the device, so it thinks only between runs. If it doesn't, set `agent_shares_device: no`.")

    @property
    def doing(self) -> str:
        if not self._requests:
            pause, complaint = self._setbacks.pause, self._setbacks.complaint
            doing = f"to be asked again in {pause:.0f} s: {complaint}" if pause else "idle"
        else:
            others = len(self._requests) - 1
            doing = self._requests[0].doing + (f" ({others} more open)" if others else "")
        return f"{self._agent.name}: {doing}"

    def next_edit(self) -> Edit | None:
        """For an idle worker. None if there is none yet."""
        edit = self._unfinished() or self._take()
        if edit is None and self._agent is not self._search:
            self.tend()
            self._idle_since = min(self._idle_since, time.monotonic())
            if not self.is_done() and self._should_fill_in():
                edit = self._ask_search(FILLING_IN)
        if edit:
            self._idle_since = math.inf
        return edit

    def settle(self, run: Run) -> None:
        """Takes note of a verdict."""
        if run.proposer != self._agent.name or self._agent is self._search:
            return
        self._setbacks.note_edit(was_trained=bool(run.total_seconds))
        self._queue_repair(run)

    def tend(self) -> None:
        """Keeps enough fresh requests open, for as long as the agent has work to do."""
        if self._agent is self._search or not self._night.runs:
            return
        now = self._program.read(), self._night.ledger.hints(self._night.tag)
        # Under a cap a dropped call costs its worst case, and an editor may save every few seconds.
        droppable = (each for each in self._requests if each.answer.done() or each.call.allowance == math.inf)
        if outdated := [each for each in droppable if (each.brief.program, each.brief.hints) != now]:
            note(f"The brief or the hints have changed, so {self._agent.name} is asked afresh.")
            self._requests = [each for each in self._requests if each not in outdated]
            drop_all(outdated)
        for request in list(self._requests):
            if request.answer.done() and (error := request.answer.exception()):
                self._fail(request, error)
        while len(self._requests) < self._wanted() and not self._setbacks.pause and not self._is_finished:
            asked = [each.crashed for each in self._requests]
            crashed = next((run for run in self._crashed if run not in asked), None)
            if crashed is None and not self._is_owed_more(asked.count(None)):
                return
            self._ask(crashed)

    def is_done(self) -> bool:
        """Whether no edit is to come, unless a run that is under way gives cause for one."""
        has_deadline, setbacks = self._deadline < math.inf, self._setbacks
        if self._night.waiting:
            return False
        if setbacks.failures and not self._is_owed_more():  # a last repair is not worth waiting for
            return True
        if setbacks.is_hopeless and self._quota is not None and not has_deadline:
            raise LabError(f"{self._agent.name} has failed {setbacks.failures} times in a row: {setbacks.complaint}")
        if self._is_finished:  # hours that are left after the money has run out go to `search`
            return self._agent is self._search or not has_deadline or not self._is_owed_more()
        return not (self._requests or self._crashed or self._is_owed_more())

    def sign_off(self) -> None:
        if not self._is_owed_more():
            note(f"{self._agent.name} has made its {self._quota} proposals. For more, raise --experiments.")
        elif self._agent is self._search:
            note(f"search stops: {self._why_search_ended}")

    def close(self) -> None:
        drop_all(self._requests)

    def _check(self) -> str:
        night, call = self._night, self._purse.open_call()
        try:
            return self._agent.check(self._program.read(), night.script, night.arena.device.kind, call)
        except OutOfMoney as error:
            if not night.runs:
                raise
            self._is_finished = True
            return str(error)
        finally:
            self._purse.close_call(call)

    def _wanted(self) -> int:
        """A request for each idle worker, and for each that will end a run while the agent thinks."""
        night = self._night
        crew, run_seconds = night.crew, night.seconds_for_a_run
        if self._takes_turns:
            return 0 if night.running or night.waiting or night.needs_repeat else 1
        if crew.size <= 1 or self._setbacks.failures:
            return 1
        ahead = math.ceil(crew.size * self._thinking_seconds / run_seconds)
        return min(crew.idle + max(1, ahead), self._affordable)

    def _ask(self, crashed: Run | None) -> None:
        night = self._night
        answers = [proposal.description for each in self._requests if (proposal := each.proposal)]
        rivals = sum(not each.answer.done() and each.crashed is None for each in self._requests)
        brief = brief_of(night, self._program.read(), crashed, answers)
        base = night.git.read(crashed.parent) if crashed else brief.script
        brief = replace(brief, guesses=self._search.guesses(brief), rivals=rivals)
        call = self._purse.open_call(is_extra=bool(self._requests))
        self._requests.append(request := Request(self._agent, brief, call, base, crashed, not self._requests))
        request.answer.add_done_callback(lambda _: self._purse.close_call(call))
        request.answer.add_done_callback(lambda _: night.crew.wake())

    def _unfinished(self) -> Edit | None:
        while self._night.waiting:
            waiting = self._night.waiting.popleft()
            if edit := self._carried_over(waiting, insist=True):  # it may be a winner, and is measured in any case
                return edit
            self._night.ledger.drop(waiting)
        return None

    def _take(self) -> Edit | None:
        if self._agent is self._search:
            edit = self._ask_search(self._agent.name) if self._is_owed_more() else None
            self._is_finished = edit is None
            return edit
        for request in list(self._requests):
            if (proposal := request.proposal) and (edit := self._accept(request, proposal)):
                return edit
        return None

    def _accept(self, request: Request, proposal: Proposal) -> Edit | None:
        self._requests.remove(request)
        self._setbacks.note_answer()
        self._thinking_seconds = request.seconds
        edit = _edit(self._agent.name, proposal, request.base)
        if crashed := request.crashed:
            self._crashed.remove(crashed)
            if proposal.script in (request.base, self._night.git.read(crashed.script)):  # it gave the idea up
                return None
            is_new = proposal.description not in crashed.description
            description = f"{crashed.description}; repair: {proposal.description}" if is_new else crashed.description
            edit = replace(edit, description=description, repairs=crashed.id)
        return self._carried_over(edit)

    def _carried_over(self, edit: Edit, insist: bool = False) -> Edit | None:
        """The same change, made to the incumbent as it is now."""
        incumbent = self._night.script
        merged = self._night.git.merge(edit.base, incumbent, edit.script, insist)
        if merged is None:
            note(f"'{one_line(edit.description, 80)}' clashes with what has been kept since, and is dropped.")
        return None if merged is None else replace(edit, script=merged, base=incumbent)

    def _ask_search(self, proposer: str) -> Edit | None:
        brief = brief_of(self._night, self._program.read())
        try:
            return _edit(proposer, self._search.propose(brief, Call()), brief.script)
        except Finished as why:
            self._why_search_ended = str(why)
            return None

    def _fail(self, request: Request, error: BaseException) -> None:
        self._requests.remove(request)
        if isinstance(error, Finished):
            if request.is_alone and not self._requests:
                note(f"{self._agent.name} stops: {error}")
                self._is_finished = True
            else:  # the money may only be held for other requests
                self._affordable = max(1, min(self._affordable - 1, len(self._requests)))
            return
        if (setbacks := self._setbacks).note_failure(error, request.asked):
            note(f"{self._agent.name} is to be asked again in {setbacks.pause:.0f} s: {setbacks.complaint}")

    def _is_owed_more(self, asked: int = 0) -> bool:
        if self._quota is None:
            return True
        made: list[Run | Edit] = [*(run for run in self._night.runs if run.status in ROWS), *self._night.under_way]
        return asked + sum(each.proposer == self._agent.name and each.repairs is None for each in made) < self._quota

    def _should_fill_in(self) -> bool:
        if not self._requests or self._takes_turns:
            return not self._requests
        night, age = self._night, self._requests[0].age
        whole_run = max(night.arena.settings.budget, night.incumbent.total_seconds)
        expected_wait = self._thinking_seconds - age
        is_overdue = max(age, time.monotonic() - self._idle_since) > whole_run
        return is_overdue or expected_wait > max(SHORT_WAIT, whole_run / 10)

    def _queue_repair(self, run: Run) -> None:
        if run.status == "crash" and self._repairs_behind(run) < MAX_REPAIRS:
            self._crashed.append(run)

    def _repairs_behind(self, run: Run) -> int:
        earlier = next((each for each in reversed(self._night.runs) if each.id == run.repairs), None)
        return 1 + self._repairs_behind(earlier) if earlier else 0


def _edit(proposer: str, proposal: Proposal, base: bytes) -> Edit:
    return Edit(proposer, proposal.script, base, one_line(proposal.description), one_line(proposal.memo, 1000))
