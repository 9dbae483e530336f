"""Races `search`, with 20 runs, against Optuna's default TPE, with 40, from a mistuned train.py."""

import csv
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pyarrow
import pyarrow.parquet
import typer

from bench.common import ROOT, bpb, measure, report
from nightlab.agents.agent import Brief, Call, Trial
from nightlab.agents.forecast import Array
from nightlab.agents.knobs import read_knobs, write_knobs
from nightlab.agents.ranges import STEPS, Span, read_ranges
from nightlab.agents.search import SearchAgent
from nightlab.errors import reporting_errors
from nightlab.referee.arena import open_arena
from nightlab.settings import load_settings

Knobs = Mapping[str, float]
Spans = Mapping[str, Span]
Score = Callable[[Knobs], float]

RUNS = Path(__file__).with_name("search_runs.tsv")
REPEATS = 8  # the last of those runs: the best setting, on fresh seeds
SEARCH_RUNS, TPE_RUNS = 20, 40  # each includes the run of the mistuned start
WIDE = {
    "matrix_lr": Span(0.004, 0.1, log=True, is_whole=False),
    "head_lr": Span(0.0005, 0.02, log=True, is_whole=False),
    "table_lr": Span(0.005, 0.5, log=True, is_whole=False),
    "cooldown": Span(0.2, 1.0, log=False, is_whole=False),
    "weight_decay": Span(0.0, 0.4, log=False, is_whole=False),
    "scalar_lr": Span(0.005, 0.2, log=True, is_whole=False),
    "adam_beta1": Span(0.6, 0.98, log=False, is_whole=False),
    "head_decay": Span(0.0, 0.2, log=False, is_whole=False),
    "final_lr": Span(0.0, 0.2, log=False, is_whole=False),
}
TRAIN = (ROOT / "train.py").read_bytes()
SHIPPED = {name: float(value) for name, value in read_knobs(TRAIN, "cpu").items() if name in WIDE}
MISTUNED = {
    "rates too low": SHIPPED | {"matrix_lr": 0.005, "head_lr": 0.0007, "table_lr": 0.007, "scalar_lr": 0.008},
    "rates too high": SHIPPED | {"matrix_lr": 0.09, "head_lr": 0.018, "table_lr": 0.4, "scalar_lr": 0.18},
    "mixed": SHIPPED | {"matrix_lr": 0.006, "head_lr": 0.001, "table_lr": 0.2, "cooldown": 0.3, "final_lr": 0.15},
}
# One epoch ends a run, and not the clock, so that a score doesn't depend on the machine's load.
SMALL = {"depth": 2, "head_size": 32, "mlp_ratio": 2, "negatives": 128, "ngram_rows": 2**15, "step_tokens": 2048}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def search_night(score: Score, spans: Spans, start: Knobs, noise: float, seed: int) -> Knobs:
    """The incumbent at the end, where a run is kept if it is lower by more than the noise."""
    script = "".join(f"{name} = {value!r}\n" for name, value in start.items())
    lines = (f"{name}: {{low: {span.low}, high: {span.high}, log: {span.log}}}\n" for name, span in spans.items())
    agent, best, level = SearchAgent(seed), start, score(start)
    trials = [Trial("baseline", "keep", "", level, script)]
    brief = Brief(f"```search\n{''.join(lines)}```", script.encode(), level, noise, "cpu", "", trials, str.encode)
    while len(trials) < SEARCH_RUNS:
        edit = agent.propose(brief, Call())
        knobs = {name: float(value) for name, value in read_knobs(edit.script, "cpu").items()}
        change = (result := score(knobs)) - brief.level
        status = "keep" if change < -noise else "discard"
        trials.append(Trial(edit.description, status, "", result, edit.script.decode(), brief.script.decode(), change))
        if status == "keep":
            best, brief = knobs, replace(brief, script=edit.script, level=result)
    return best


def tpe_night(score: Score, spans: Spans, start: Knobs, seed: int) -> Knobs:
    """Its best trial."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(dict(start))
    study.optimize(
        lambda trial: score({n: trial.suggest_float(n, s.low, s.high, log=s.log) for n, s in spans.items()}), TPE_RUNS
    )
    return study.best_params


def positions(knobs: Knobs) -> Array:
    return np.array([span.position(knobs[name]) for name, span in WIDE.items()])


def knobs_at(spans: Spans, at: Array) -> Knobs:
    return {name: float(spans[name].ladder[round(each * STEPS)]) for name, each in zip(spans, at, strict=True)}


def read_runs() -> tuple[list[dict[str, float]], float]:
    """The real runs, and the standard deviation of a score."""
    rows = csv.DictReader(RUNS.read_text().splitlines(), delimiter="\t")
    runs = [{name: float(value) for name, value in row.items()} for row in rows]
    return runs, statistics.stdev(run["val_bpb"] for run in runs[-REPEATS:])


def fit_surrogate(runs: list[dict[str, float]]) -> Score:
    """Eight small neural networks, which assume neither the bowls nor the sums that `search` does."""
    inputs = np.array([[*(2 * positions(run) - 1), 1] for run in runs])
    floor, random = min(run["val_bpb"] for run in runs) - 0.05, np.random.default_rng(0)
    logs = np.log([[run["val_bpb"] - floor] for run in runs])
    first, second = random.normal(0, 0.5, (8, inputs.shape[1], 16)), random.normal(0, 0.1, (8, 16, 1))
    first_speed, second_speed, mean = np.zeros_like(first), np.zeros_like(second), logs.mean()
    for _ in range(1500):
        hidden = np.tanh(inputs @ first)
        error = (mean + hidden @ second - logs) / len(runs)
        first_speed = 0.97 * first_speed + inputs.T @ (error * second.mT * (1 - hidden**2)) + 1e-3 * first
        second_speed = 0.97 * second_speed + hidden.mT @ error + 1e-3 * second
        first, second = first - 0.1 * first_speed, second - 0.1 * second_speed
    return lambda knobs: floor + np.exp(mean + (np.tanh([[*(2 * positions(knobs) - 1), 1]] @ first) @ second).mean())


def race(truth: Score, spans: Spans, start: Knobs, noise: float, seed: int) -> tuple[float, float, float]:
    """The true scores of the start, and of what `search` and TPE hand over."""
    start = {name: min(max(start[name], span.low), span.high) for name, span in spans.items()}
    random = np.random.default_rng([seed, 1])

    def score(knobs: Knobs) -> float:
        return truth(knobs) + random.normal(0, noise)

    ours, theirs = search_night(score, spans, start, noise, seed), tpe_night(score, spans, start, seed)
    return truth(start), truth(ours), truth(theirs)


@app.command()
def surrogate(seeds: int = 100, first_seed: int = 10_000, shipped_ranges: bool = False, noise: float = 0) -> None:
    """Many nights on a model of the real runs. The ranges are wide, or else program.md's. Noise 0 is the real runs'."""
    runs, real_noise = read_runs()
    distinct, errors, noise = runs[:-REPEATS], list[float](), noise or real_noise
    for fold in range(5):
        model = fit_surrogate([run for index, run in enumerate(distinct) if index % 5 != fold])
        errors += [abs(model(run) - run["val_bpb"]) for run in distinct[fold::5]]
    print(f"noise {noise:.4f}; the surrogate's median error on runs left out {statistics.median(errors):.4f}")
    offered = read_ranges((ROOT / "program.md").read_text(), "cpu", SHIPPED) if shipped_ranges else WIDE
    spans = {name: span for name, span in offered.items() if isinstance(span, Span)}
    truth, met = fit_surrogate(runs), []
    for index, name in enumerate([*MISTUNED, "random"]):
        nights = []
        for seed in range(first_seed + index * seeds, first_seed + (index + 1) * seeds):
            start = MISTUNED.get(name) or knobs_at(spans, np.random.default_rng([seed, 2]).random(len(spans)))
            nights.append(race(truth, spans, start, noise, seed))
        before, ours, theirs = np.array(nights).T
        lead = theirs - ours
        print(
            f"{name}: start {before.mean():.4f}, search {ours.mean():.4f}, TPE {theirs.mean():.4f}; search is ahead on "
            f"{(lead >= 0).mean():.0%} of nights; standard error {lead.std(ddof=1) / seeds**0.5:.4f}"
        )
        met.append(report("  TPE's true val_bpb less search's", lead.tolist(), least=0))
    sys.exit(not all(met))


@contextmanager
def real_runs(data: Path, first_seed: int) -> Iterator[Score]:
    """Trains on the start of the first shard, and scores on the start of the last. Each run has a new seed."""
    os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1")  # compiling would outlast the run
    shards, seeds = sorted(data.glob("shard_*.parquet")), itertools.count(first_seed)
    script = write_knobs(TRAIN, "cpu", {**SMALL, "max_epochs": 1.0})
    with tempfile.TemporaryDirectory() as folder:
        for index, characters in ((0, 600_000), (-1, 120_000)):
            texts = pyarrow.parquet.read_table(shards[index])["text"].to_pylist()
            count = sum(total <= characters for total in itertools.accumulate(map(len, texts)))
            pyarrow.parquet.write_table(pyarrow.table({"text": texts[:count]}), Path(folder, shards[index].name))
        arena = open_arena(load_settings(ROOT, data=folder, device="cpu", context=64, vocabulary=1024, budget=300))
        yield lambda knobs: bpb(measure("run", write_knobs(script, "cpu", knobs), arena, 300, next(seeds)))


@app.command()
def night(data: Path, seed: int = 0, reruns: int = 10) -> None:
    """One real night each. What each hands over is trained again, since a best score is partly luck."""
    start, (_, noise) = MISTUNED["mixed"], read_runs()
    with real_runs(data, 1000) as score:
        handed = {"search": search_night(score, WIDE, start, noise, seed), "TPE": tpe_night(score, WIDE, start, seed)}
    scores = {}
    for name, knobs in handed.items():
        with real_runs(data, 2000) as score:
            scores[name] = [score(knobs) for _ in range(reruns)]
        report(f"{name}, trained again", scores[name])
        print(*(f"{knob} {value:.3g}" for knob, value in knobs.items()), sep=", ")
    sys.exit(not report("TPE's val_bpb less search's", np.subtract(scores["TPE"], scores["search"]).tolist(), least=0))


@app.command()
def collect(data: Path) -> None:
    """New runs for the surrogate: 60 spread over the ranges, 50 near the best so far, and repeats of the best."""
    random = np.random.default_rng(0)
    spread = (random.permuted(np.tile(np.arange(60), (len(WIDE), 1)), axis=1).T + 0.5) / 60
    with real_runs(data, 0) as score:
        done = [(score(knobs), knobs) for knobs in (knobs_at(WIDE, at) for at in spread)]
        for _ in range(50):
            good = sorted(done, key=lambda run: run[0])[random.integers(5)][1]
            knobs = knobs_at(WIDE, (positions(good) + random.normal(0, 0.2, len(WIDE))).clip(0, 1))
            done.append((score(knobs), knobs))
        best = min(done, key=lambda run: run[0])[1]
        done += [(score(best), best) for _ in range(REPEATS)]
    rows = [[*WIDE, "val_bpb"], *([*map(str, knobs.values()), f"{result:.5f}"] for result, knobs in done)]
    RUNS.write_text("".join("\t".join(row) + "\n" for row in rows))


@app.command()
def speed() -> None:
    """Times proposals for train.py and program.md. One trial in five has its own code, and one in ten crashed."""
    program, random, met = (ROOT / "program.md").read_text(), np.random.default_rng(0), []
    ranges = read_ranges(program, "cpu", read_knobs(TRAIN, "cpu"))
    scripts, trials = {"0": TRAIN}, [Trial("baseline", "keep", "", 1.4, "0")]
    for count, most in ((1000, 0.1), (10_000, None)):
        for index in range(len(trials), count):
            knobs = {name: each.ladder[random.integers(STEPS + 1)] for name, each in ranges.items()}
            scripts[str(index)] = write_knobs(TRAIN, "cpu", knobs) + b"x = %d\n" % index * (index % 5 == 0)
            change = random.exponential(0.02)
            status, score = ("crash", None) if index % 10 == 1 else ("discard", 1.4 + change)
            trials.append(Trial("", status, "", score, str(index), "0", change))
        agent, brief = SearchAgent(0), Brief(program, TRAIN, 1.4, 0.003, "cpu", "", trials, scripts.__getitem__)
        seconds = []
        for _ in range(11):
            began = time.perf_counter()
            agent.propose(brief, Call())
            seconds.append(time.perf_counter() - began)
        report(f"Seconds for the first proposal, {count} trials", seconds[:1])
        met.append(report(f"Seconds for a later one, {count} trials", seconds[1:], most=most))
    sys.exit(not all(met))


if __name__ == "__main__":
    with reporting_errors():
        app()
