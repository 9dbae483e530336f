"""The GPU targets that need no download, in a few minutes. The targets are those of one H100."""

from pathlib import Path

import typer

from bench.common import ROOT, bpb, measure, report, speed
from nightlab.agents.knobs import Value, write_knobs
from nightlab.corpus.store import unigram_counts
from nightlab.errors import reporting_errors
from nightlab.referee.arena import open_arena
from nightlab.settings import load_settings

PUBLISHED_SPEED = 1.665e6  # tokens a second, on an H100
PUBLISHED_MODEL: dict[str, Value] = {
    "depth": 8,
    "width_per_layer": 64,
    "short_window": 1024,
    "ngram_rows": 0,
    "lookback": False,
    "step_tokens": 2**19,
    "shrink": 0.0,
}


def benchmark(reference: Path, data: str = "builtin") -> None:
    """Exits with 1 if a target is missed."""
    arena = open_arena(load_settings(ROOT, data=data, device="cuda"))
    script = (ROOT / "train.py").read_bytes()
    one_epoch = min(60, int(unigram_counts(arena.corpus.public).sum()) / PUBLISHED_SPEED)
    theirs = measure("reference", reference.read_bytes(), arena, one_epoch, 1)
    published = measure("the published model", write_knobs(script, "cuda", PUBLISHED_MODEL), arena, 20, 1)
    ours = measure("train.py", script, arena, one_epoch / 4, 1)
    met = [
        report("published model, million tokens/s", [speed(published) / 1e6], least=2.3),
        report("published model, peak memory in GB", [published.peak_memory_mb * 2**20 / 1e9], most=22),
        report("val_bpb in 1/4 of the time, over the reference's", [bpb(ours) / bpb(theirs)], most=1),
    ]
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    with reporting_errors():
        typer.run(benchmark)
