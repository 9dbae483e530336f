"""What the progress plot shows, on the page and in progress.png alike."""

from dataclasses import dataclass
from typing import Self

from nightlab.record.board import Board
from nightlab.record.ledger import experiments

Point = tuple[float, float]  # a run's number, and bits per byte


@dataclass(frozen=True)
class Progress:
    best: list[Point]  # steps of the lowest kept score so far
    level: list[Point]  # steps of the middle of the noise band
    repeats: list[Point]
    noise: float | None
    band: str  # its legend
    low: float
    high: float  # worse scores are drawn at the edge, or one that blew up would flatten the rest

    @classmethod
    def of(cls, board: Board) -> Self | None:
        """None if no run has a score."""
        scored = [(number, row.val_bpb) for number, row in enumerate(board.rows) if row.val_bpb]
        if not scored:
            return None
        kept = [(number, score) for number, score in scored if board.rows[number].status == "keep"]
        best: list[Point] = [scored[0]]
        for number, score in kept:
            if score < best[-1][1]:
                best.append((number, score))
        level, repeats = _levels_and_repeats(board)
        level = level or best

        scores = sorted(score for _, score in scored)
        needed = [score for _, score in (*best, *kept, *level)]
        low = min(scores[0], min(needed) - (board.noise or 0), *(score for _, score in repeats))
        high = max(max(needed) + 2 * (board.noise or 0), scores[2 * len(scores) // 3])
        span = high - low or high / 100
        end = len(board.rows) - 1
        best, level = ([*steps, (end, steps[-1][1])] for steps in (best, level))
        band = f"{'incumbent' if board.runs else 'best'} ± noise of {board.noise or 0:.2g}"
        return cls(best, level, repeats, board.noise, band, low - 0.08 * span, high + 0.15 * span)


def _levels_and_repeats(board: Board) -> tuple[list[Point], list[Point]]:
    """A repeat has no number, so it stands just after the run before it."""
    numbers = {run.id: number for number, run in enumerate(experiments(board.runs))}
    levels: dict[float, float] = {}
    repeats, number = [], 0
    for run in board.runs:
        number = max(number, numbers.get(run.id, 0))
        levels[number] = round(run.level, 6)
        if run.status == "repeat" and run.val_bpb:
            repeats.append((number + 0.3, run.val_bpb))
    return list(levels.items()), repeats
