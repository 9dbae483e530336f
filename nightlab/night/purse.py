"""A night's money, shared between the requests that are open."""

import math
import threading

from nightlab.agents.agent import Call
from nightlab.record.ledger import Ledger

HELD_SHARE = 0.25  # of the money that is left, for all open requests together


class Purse:
    def __init__(self, ledger: Ledger, tag: str, most: float | None) -> None:
        self._ledger, self._tag, self._most = ledger, tag, most or math.inf
        self._held: dict[threading.Event, float] = {}  # dollars, for each call that has not ended

    def open_call(self, is_extra: bool = False) -> Call:
        """A request that is dropped costs its worst case, so those beyond the first get only a share of the money."""

        def charge(dollars: float) -> None:
            self._ledger.charge(self._tag, dollars)
            self._held[call.dropped] = self._held.get(call.dropped, 0) + dollars

        call = Call(self._left(), charge, left=self._share if is_extra else self._left)
        return call

    def close_call(self, call: Call) -> None:
        self._held.pop(call.dropped, None)

    def _left(self) -> float:
        return self._most - self._ledger.spent(self._tag)

    def _share(self) -> float:
        held = sum(list(self._held.values()))
        return HELD_SHARE * (self._left() + held) - held
