"""`nightlab watch`: a running night, in the terminal."""

import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live as Screen
from rich.text import Text

from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.record.board import Board
from nightlab.record.ledger import Ledger
from nightlab.record.live import Training, read_live
from nightlab.text import one_line

BLOCKS = " ▁▂▃▄▅▆▇█"
CURVE_HEIGHT, LABEL_WIDTH = 6, 8


def watch(lab: Lab) -> None:
    """Until the night ends. Anything but a terminal gets one picture."""
    if lab.holder() is None:
        raise LabError("No night is running in this lab. `nightlab board` shows the last one.")
    console = Console()
    if not console.is_terminal:
        print(picture(lab, width=100))
        return
    with Screen(console=console, auto_refresh=False, vertical_overflow="crop") as screen:
        while lab.holder() is not None:
            screen.update(Text(picture(lab, console.width), no_wrap=True, overflow="ellipsis"), refresh=True)
            time.sleep(1)
    print("The night has ended.")


def picture(lab: Lab, width: int) -> str:
    if (live := read_live(lab)) is None:
        return "Getting ready."
    with Ledger(lab.ledger) as ledger:
        cost, has_runs = ledger.spent(live.tag), any(night.tag == live.tag for night in ledger.nights())
        board = Board.of_night(ledger, live.tag).as_text(most_rows=10) if has_runs else ""
    now = [f"{one_line(name)}  {_doing(run)}".lstrip() for name, run in sorted(live.workers.items())]
    match list(live.workers.values()):
        case []:
            now = ["waiting for a worker"]
        case [Training() as run]:
            now += plot(run.curve, run.budget, width - LABEL_WIDTH - 1)
    return "\n".join([*now, "", f"agent {one_line(live.agent)}", f"cost so far ${cost:.2f}", "", board])


def _doing(run: Training | None) -> str:
    if run is None:
        return "between runs"
    loss = f", loss {run.curve[-1][1]:.4f}" if run.curve else ""
    left = f"{loss}, {max(0, run.budget - run.seconds):.0f} s left" if run.stage == "training" else ""
    return f"{run.stage}{left}: {one_line(run.description)}"


def plot(curve: Sequence[tuple[float, float]], budget: float, width: int) -> list[str]:
    """Loss against time, as columns. The first steep fall is clipped, or it would flatten the rest."""
    if not curve:
        return []
    losses = [loss for _, loss in curve]
    low, high = min(losses), max(losses[len(losses) // 10 :])
    heights, points = [], list(curve)
    for column in range(min(width, int(width * curve[-1][0] / budget) + 1)):
        while len(points) > 1 and points[1][0] <= budget * (column + 1) / width:
            points.pop(0)
        heights.append(1 + round((8 * CURVE_HEIGHT - 1) * (points[0][1] - low) / (high - low or 1)))
    labels = {CURVE_HEIGHT - 1: f"{high:.4f}", 0: f"{low:.4f}"}
    return [
        labels.get(row, "").ljust(LABEL_WIDTH) + "".join(BLOCKS[max(0, min(8, each - 8 * row))] for each in heights)
        for row in reversed(range(CURVE_HEIGHT))
    ]
