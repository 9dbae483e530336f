"""What the trials so far say about the knobs, whoever proposed them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from nightlab.agents.agent import Brief
from nightlab.agents.knobs import Stencil, Value

Setting = tuple[Value, ...]  # one value for each tuned knob
Item = TypeVar("Item")

MOST_MODELLED = 80  # the model's cost grows with the cube of this
MOST_CRASHES, MOST_PENDING = 30, 64


class Run(NamedTuple):
    setting: Setting
    code: int  # stands for all of the script but the tuned knobs
    parent_code: int | None
    val_bpb: float
    change: float


@dataclass(frozen=True)
class History:
    incumbent: Setting
    runs: Sequence[Run]  # a bounded number, oldest first
    crashes: Sequence[Setting]  # likewise; only those that the knobs alone can have caused
    survivors: Sequence[Setting]
    tried: set[Setting]


class Reader:
    """Reads each script once, for as long as the tuned knobs stay the same. Not safe between threads."""

    def __init__(self) -> None:
        self._stencil, self._names = Stencil(()), tuple[str, ...]()
        self._known: dict[str, tuple[Setting, int]] = {}

    def read(self, brief: Brief, knobs: Mapping[str, Value]) -> History:
        """`knobs` are the tuned ones, with the incumbent's values."""
        stencil, names = Stencil.cut(brief.script, brief.device, knobs), tuple(knobs)
        if (stencil, names) != (self._stencil, self._names):
            self._stencil, self._names, self._known = stencil, names, {}
        known, incumbent = self._known, tuple(knobs.values())
        keys = {key for trial in brief.trials for key in (trial.script, trial.parent) if key}
        for key in keys.union(brief.pending) - known.keys():
            found, code = stencil.read(brief.read_script(key))
            known[key] = tuple(found.get(name, knobs[name]) for name in names), code

        trials = [trial for trial in brief.trials if trial.script]
        scored: dict[str, int] = {}  # where each script last got a score
        moves, crashes = [], []
        for index, trial in enumerate(trials):
            (setting, code), parent = known[trial.script], known.get(trial.parent)
            has_moved = parent is None or setting != parent[0]
            if trial.val_bpb is not None and math.isfinite(trial.val_bpb):
                scored[trial.script] = index
                moves += [index] * has_moved
            elif trial.status == "crash" and has_moved and parent and code == parent[1]:
                crashes.append(setting)

        # A move says little without the run that it started from, whose code may be its own.
        moves = _thinned(moves, MOST_MODELLED)
        parents = {scored[trials[index].parent] for index in moves if trials[index].parent in scored}
        runs = []
        for trial in (trials[index] for index in sorted({*moves, *parents})):
            parent_code = known[trial.parent][1] if trial.parent else None
            runs.append(Run(*known[trial.script], parent_code, trial.val_bpb or 0, trial.change or 0))
        now = (incumbent, stencil.read(brief.script)[1])
        if all(run[:2] != now for run in runs):
            runs.append(Run(*now, None, brief.level, 0))
        # Pretending that these tied sends the next proposal elsewhere.
        pending = [known[key][0] for key in brief.pending if known[key][0] != incumbent]
        runs += [Run(setting, now[1], None, brief.level, 0) for setting in pending[-MOST_PENDING:]]
        survivors = [incumbent, *_thinned([known[key][0] for key in scored], 300)]
        tried = {incumbent, *pending, *(known[trial.script][0] for trial in trials)}
        return History(incumbent, runs, _thinned(crashes, MOST_CRASHES), survivors, tried)


def _thinned(items: list[Item], most: int) -> list[Item]:
    """The latest, and an even sample of the rest, which remembers what was learned far from here."""
    if len(items) <= most:
        return items
    older, latest = items[: -most // 2], items[-most // 2 :]
    return older[:: math.ceil(len(older) / (most // 2))] + latest
