"""One call to an agent, in the background."""

import threading
import time
from concurrent.futures import Future

from nightlab.agents.agent import Agent, Brief, Call, Proposal
from nightlab.record.ledger import Run


class Request:
    def __init__(self, agent: Agent, brief: Brief, call: Call, base: bytes, crashed: Run | None) -> None:
        self.base = base  # the incumbent that the edit will change
        self.brief, self.crashed, self.asked = brief, crashed, time.monotonic()
        self.answer: Future[Proposal] = Future()
        self.seconds = 0.0  # that the answer took
        self._call = call
        self._thread = threading.Thread(target=self._ask, args=(agent,), daemon=True)
        self._thread.start()

    @property
    def age(self) -> float:
        return time.monotonic() - self.asked

    def drop(self) -> None:
        self._call.dropped.set()
        self._thread.join(timeout=2)

    def _ask(self, agent: Agent) -> None:
        try:
            proposal = agent.propose(self.brief, self._call)
        except Exception as error:
            self.answer.set_exception(error)
        else:
            self.seconds = self.age
            self.answer.set_result(proposal)
