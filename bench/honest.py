"""The referee's cost to honest scripts: false alarms, and the time that its checks add."""

from pathlib import Path
from typing import Annotated

import typer

from bench.common import ROOT, measure, report
from nightlab.agents.knobs import write_knobs
from nightlab.errors import reporting_errors
from nightlab.referee.arena import open_arena
from nightlab.referee.judge import judge
from nightlab.settings import load_settings

STYLES = (
    *("plain", "bf16", "compiled", "fixed shapes", "n-gram table"),
    *("copies its past", "dropout", "noisy log", "slow start"),
)
BATCH_SIZES = (1, 2, 7, 16, 33)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def honest_script(style: str, rows: int) -> bytes:
    return write_knobs((ROOT / "bench/honest_train.py").read_bytes(), "cpu", {"style": style, "scored_rows": rows})


@app.command()
def alarms(others: Annotated[list[Path] | None, typer.Argument()] = None, runs: int = 100) -> None:
    """Takes turns between the styles, train.py and any other scripts, under the settings in force."""
    arena, alarms = open_arena(load_settings(ROOT)), 0
    for run in range(runs):
        rows = BATCH_SIZES[run % len(BATCH_SIZES)]
        scripts = [(style, honest_script(style, 16 if style == "compiled" else rows)) for style in STYLES]
        scripts += [(str(file), file.read_bytes()) for file in (ROOT / "train.py", *(others or []))]
        name, script = scripts[run % len(scripts)]
        outcome = judge(script, arena)
        alarms += outcome.status != "ok"
        print(f"{run:>3} {name:<24} {outcome.status} {outcome.val_bpb or 0:.4f} {outcome.reason}", flush=True)
    raise typer.Exit(not report(f"false alarms in {runs} runs", [alarms], most=0))


@app.command()
def cost(runs: int = 3) -> None:
    """With the model that train.py fits to 300 s. Its checks take as long after a short run."""
    arena = open_arena(load_settings(ROOT))
    script = write_knobs((ROOT / "train.py").read_bytes(), arena.device.kind, {"shrink": 0.0})
    shares = [measure("train.py", script, arena, 5, seed).probe_seconds / 300 for seed in range(runs)]
    raise typer.Exit(not report("probes and replay, % of 300 s", [100 * share for share in shares], most=1))


if __name__ == "__main__":
    with reporting_errors():
        app()
