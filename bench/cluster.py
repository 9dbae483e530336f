"""The targets for many workers. docs/clusters.md has the method. Settings come from NIGHTLAB_*."""

import os
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import typer

from bench.common import report
from bench.labs import INSTANT, disagreements, make_lab, runs_of, start_night
from bench.nodes import open_cluster
from bench.simulated_night import World, keeps_in_time, read_effects
from bench.verdict import FIRST_SEED, NOISES
from nightlab.device import usable_cores
from nightlab.errors import LabError, reporting_errors
from nightlab.record.ledger import Ledger

OVERNIGHT = 100  # runs of one worker
HORIZONS = (17, 19, 25, 50, OVERNIGHT)  # tried in turn, since a long history is slow to simulate
KNOBS = "```search\nlabel: {low: 1, high: 9999}\nother: {low: 1, high: 9999}\n```"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def runs_a_second(folder: Path, seconds: float, workers: int, rounds: int, *flags: object) -> float:
    """Each worker's rate, from the end of its first experiment to the end of its last, summed.

    The baseline doesn't wait, so that the bench is short. Whatever comes between two experiments counts against it.
    """
    waiting = f"LABEL = 0\nOTHER = 0\ntime.sleep({seconds} * bool(LABEL or OTHER))"
    lab = make_lab(folder, INSTANT.replace("time.sleep(SECONDS)\nLABEL = 0", waiting), KNOBS)
    status = start_night(lab, "--experiments", rounds * workers, "--budget", seconds + 5, *flags).wait()
    if status or disagreements(lab):
        raise LabError((lab.root / "run.log").read_text()[-2000:])
    ends = defaultdict(list)
    with Ledger(lab.ledger) as ledger:
        for run in runs_of(lab):
            if run.parent and run.status != "disturbed":
                ends[ledger.outcome(run)["worker"]].append(run.finished)
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in ends.values() if len(times) > 1)


@app.command()
def throughput(workers: int = 16, seconds: float = 15, rounds: int = 4) -> None:
    """On as many nodes as it takes to give each worker a core of its node."""
    with tempfile.TemporaryDirectory() as name:
        folder, cores = Path(name), usable_cores()
        alone = runs_a_second(folder / "alone", seconds, 1, 3, "--workers", 1)
        with open_cluster(folder) as cluster:
            os.environ.update(cluster.token)
            for first in range(0, workers, cores):
                cluster.add_node(min(cores, workers - first))
            together = runs_a_second(folder / "together", seconds, workers, rounds, "--ray", cluster.address)
    print(f"experiments an hour: {3600 * alone:.0f} with one worker, {3600 * together:.0f} with {workers}")
    raise typer.Exit(not report("% of linear throughput", [100 * together / (workers * alone)], least=90))


def times_sooner(effects: list[float], noise: float, workers: int, nights: int, clash_share: float) -> float:
    """One worker's night, over the time at which the mean gain of many reaches that night's mean gain."""
    seeds = range(FIRST_SEED, FIRST_SEED + nights)
    alone = [keeps_in_time(World(effects, noise, OVERNIGHT), seed, 1) for seed in seeds]
    goal = statistics.mean(sum(gain for _, gain in keeps) for keeps in alone)
    for horizon in HORIZONS:
        together = (keeps_in_time(World(effects, noise, horizon), seed, workers, clash_share) for seed in seeds)
        gain = 0.0
        for time, step in sorted(keep for keeps in together for keep in keeps):
            if (gain := gain + step / nights) >= goal:
                return OVERNIGHT / time
    raise LabError(f"At noise {noise:g}, {workers} workers had not gained {goal:.4f} in the time of a night.")


@app.command()
def sooner(log: Path, workers: int = 8, nights: int = 1000, clash_share: float = 0) -> None:
    """LOG is the results.tsv that the edits' effects are drawn from."""
    effects = read_effects(log)
    met = [
        report(
            f"times sooner, at noise {noise:g}", [times_sooner(effects, noise, workers, nights, clash_share)], least=5
        )
        for noise in NOISES
    ]
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    with reporting_errors():
        app()
