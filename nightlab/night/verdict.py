"""Keep or revert: a pure function of two measurements."""

from dataclasses import dataclass
from typing import Literal

TIE = 0.0005  # bits per byte


@dataclass(frozen=True)
class Measure:
    val_bpb: float
    lines: int


@dataclass(frozen=True)
class Verdict:
    status: Literal["keep", "discard", "crash"]
    explanation: str


def count_lines(script: bytes) -> int:
    """Lines of code: deleting comments is no simplification."""
    return sum(line.strip()[:1] not in (b"", b"#") for line in script.splitlines())


def decide(incumbent: Measure, challenger: Measure) -> Verdict:
    change = round(challenger.val_bpb - incumbent.val_bpb, 6)  # as results.tsv shows scores
    scores = f"{challenger.val_bpb:.6f} against the incumbent's {incumbent.val_bpb:.6f} ({change:+.6f})"
    if change < 0:
        return Verdict("keep", f"Lower: {scores}.")
    if change <= TIE and challenger.lines < incumbent.lines:
        return Verdict("keep", f"A tie with {incumbent.lines - challenger.lines} fewer lines: {scores}.")
    return Verdict("discard", f"No lower: {scores}.")
