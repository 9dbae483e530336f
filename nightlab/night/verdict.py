"""Keep or revert: a pure function of the night's runs and one more score."""

import ast
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import hypot
from typing import Literal

from nightlab.errors import UNPARSABLE
from nightlab.night.belief import believe, odds_of_gain
from nightlab.night.observations import Observation, check_score, highest_credible

CREEP = 2.0  # noises above the night's lowest level, past which nothing is a tie


@dataclass(frozen=True)
class Verdict:
    status: Literal["keep", "discard", "crash"]
    explanation: str


@lru_cache(maxsize=16)
def count_lines(script: bytes) -> int:
    """Lines of code as Python itself would lay them out, so comments, docstrings and formatting count for nothing."""
    try:
        tree = ast.parse(script)
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value = ast.Name("\0")  # no source can hold this name
        return sum(line.strip() not in ("", "\0") for line in ast.unparse(tree).split("\n"))
    except UNPARSABLE:  # it would crash, and so is never weighed
        return len(script.splitlines())


def decide(history: Sequence[Observation], val_bpb: float, added_lines: int, line_price: float) -> Verdict:
    """Judges an edit that scored `val_bpb`. The history does not hold that run yet."""
    check_score(val_bpb)
    belief = believe(history)
    change = round(val_bpb - belief.level, 6) + 0.0  # as results.tsv shows scores, and never -0
    cost = max(added_lines, 0) * line_price
    scores = f"{val_bpb:.6f} against the incumbent's {belief.level:.6f} ({change:+.6f}, noise {belief.noise:.6f})"
    price = f" above the {cost:.6f} charged for {_lines(added_lines)} more" if cost else ""
    chance, needed = odds_of_gain(belief, val_bpb, cost) if change < 0 else (0.0, 1.0)
    odds = f"the chance of a real gain{price} is {chance:.0%}, where {needed:.0%} is needed"
    if chance > needed and val_bpb > highest_credible(history):
        return Verdict("discard", f"Far above every run of the incumbent itself: {scores}.")
    if chance > needed:
        return Verdict("keep", f"Lower: {scores}, and {odds}.")
    if added_lines < 0 and change <= hypot(belief.noise, belief.level_sd):
        ceiling = _lowest_level(history) + CREEP * belief.noise
        if val_bpb <= ceiling:
            return Verdict("keep", f"A tie with {_lines(-added_lines)} fewer: {scores}.")
        return Verdict("discard", f"A tie, but above the {ceiling:.6f} to which ties may raise the score: {scores}.")
    if change < 0:
        return Verdict("discard", f"Not clearly lower: {scores}, and {odds}.")
    return Verdict("discard", f"No lower: {scores}.")


def _lowest_level(history: Sequence[Observation]) -> float:
    """The lowest median of three successive scores of incumbents, which one lucky run can't set."""
    scores = [run.val_bpb for run in history if run.kind != "discard"]
    return min(statistics.median(scores[start : start + 3]) for start in range(max(1, len(scores) - 2)))


def _lines(count: int) -> str:
    return "1 line" if count == 1 else f"{count} lines"
