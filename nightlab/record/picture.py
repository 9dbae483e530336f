"""progress.png."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nightlab.drawing import drawing
from nightlab.record.board import Board
from nightlab.record.page import SIGNATURE
from nightlab.record.progress import Point, Progress
from nightlab.text import one_line

GREEN, GREY, BLUE, RED, INK = "#0b7f5b", "#9aa1ad", "#4666d1", "#c9403a", "#1b1f27"
MOST_NAMED = 6


def draw(board: Board, headline: str) -> bytes:
    with drawing(image := io.BytesIO(), (11, 6), 140, SIGNATURE) as figure:
        axes = figure.subplots()
        axes.set_title(f"{one_line(board.title, 50)}: {headline}", loc="left", weight="bold", color=INK, pad=28)
        axes.set(xlabel="run", ylabel="val_bpb (lower is better)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.ticklabel_format(useOffset=False)
        axes.grid(axis="y", alpha=0.25)
        if progress := Progress.of(board):
            _plot(axes, board, progress)
            _name_the_largest_gains(figure, axes, board)
    return image.getvalue()


def _plot(axes: Axes, board: Board, progress: Progress) -> None:
    def dots(label: str, points: list[Point], marker: str, colour: str, size: float, is_hollow: bool = False) -> None:
        if points:
            numbers, scores = zip(*[(x, min(y, progress.high)) for x, y in points], strict=True)
            face = "white" if is_hollow else colour
            axes.plot(numbers, scores, marker, color=colour, mfc=face, ms=size, label=label, clip_on=False)

    if progress.noise:
        numbers, levels = zip(*progress.level, strict=True)
        below, above = ([level + side * progress.noise for level in levels] for side in (-1, 1))
        axes.fill_between(numbers, below, above, step="post", color=GREEN, alpha=0.16, lw=0, label=progress.band)
    axes.step(*zip(*progress.best, strict=True), where="post", color=GREEN, label="running best")
    scores = {number: row.val_bpb for number, row in enumerate(board.rows) if row.val_bpb}
    others = [(number, score) for number, score in scores.items() if board.rows[number].status != "keep"]
    dots("not kept", [point for point in others if point[1] <= progress.high], "o", GREY, 3.5)
    dots("off the scale", [point for point in others if point[1] > progress.high], "^", GREY, 4)
    dots("repeat", progress.repeats, "D", BLUE, 3.5)
    dots("no score", [(number, progress.low) for number in range(len(board.rows)) if number not in scores], "x", RED, 5)
    dots(
        "kept", [(number, scores[number]) for number in board.keeps if number not in board.within_noise], "o", GREEN, 7
    )
    dots("kept, within noise", [(number, scores[number]) for number in board.within_noise], "o", GREEN, 7, True)
    axes.set_ylim(progress.low, progress.high)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=8, frameon=False, fontsize=8, borderaxespad=0.5)


def _name_the_largest_gains(figure: Figure, axes: Axes, board: Board) -> None:
    changes, lines = board.kept_changes, []
    for number in sorted(sorted(changes, key=changes.__getitem__)[:MOST_NAMED]):
        row = board.rows[number]
        point = (number, row.val_bpb or 0)
        axes.annotate(str(number), point, (-5, -5), textcoords="offset points", ha="right", va="top", color=GREEN)
        lines.append(f"run {number:<5} {changes[number]:+.6f}  {one_line(row.description, 110)}")
    figure.supxlabel("\n".join(lines), x=0.07, ha="left", family="monospace", fontsize=8.5, color=INK, linespacing=1.4)
