"""One call to an agent, in the background."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

from nightlab.agents.agent import Agent, Brief, Call, Proposal
from nightlab.record.ledger import Run


class Request:
    def __init__(
        self, agent: Agent, brief: Brief, call: Call, base: bytes, crashed: Run | None, is_alone: bool
    ) -> None:
        self.is_alone = is_alone  # no other request was open when it was made
        self.base = base  # the incumbent that the edit will change
        self.brief, self.crashed, self.asked = brief, crashed, time.monotonic()
        self.answer: Future[Proposal] = Future()
        self.seconds = 0.0  # that the answer took
        self.call = call
        threading.Thread(target=self._ask, args=(agent,), daemon=True).start()

    @property
    def age(self) -> float:
        return time.monotonic() - self.asked

    @property
    def proposal(self) -> Proposal | None:
        return self.answer.result() if self.answer.done() and not self.answer.exception() else None

    @property
    def doing(self) -> str:
        if proposal := self.proposal:
            return f"next: {proposal.description}"
        task = f"repairing {self.crashed.description}" if self.crashed else "thinking"
        return f"{task}, for {self.age:.0f} s"

    def _ask(self, agent: Agent) -> None:
        try:
            proposal = agent.propose(self.brief, self.call)
        except Exception as error:
            self.answer.set_exception(error)
        else:
            self.seconds = self.age
            self.answer.set_result(proposal)


def drop_all(requests: Sequence[Request]) -> None:
    for request in requests:
        request.call.dropped.set()
    wait([request.answer for request in requests], timeout=2)
