"""The verdict against keeping every lower score, over simulated nights. docs/verdict.md has the method.

python -m bench.verdict RESULTS_TSV [OTHER_RESULTS_TSV ...]
"""

import argparse
import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from bench.common import report
from bench.simulated_night import Night, World, read_effects, simulate
from nightlab.night.belief import believe
from nightlab.night.observations import Observation

NOISES = (0.0004, 0.001, 0.003)
OTHER_NOISES = (0.0004, 0.003, 0.02)
FIRST_SEED = 10_000  # the rule was tuned on other seeds


def compare(name: str, world: World, nights: int) -> tuple[Night, Night]:
    """The mean night under the verdict, and under greedy."""
    seeds = range(FIRST_SEED, FIRST_SEED + nights)
    ours, greedy = (_mean([simulate(world, seed, greedy=rule) for seed in seeds]) for rule in (False, True))
    print(
        f"{name}, noise {world.noise:g} (verdict / greedy): gain {ours.gain:.4f} / {greedy.gain:.4f}, "
        f"false keeps {ours.false_keeps:.2f} / {greedy.false_keeps:.2f}, "
        f"bias {ours.bias / world.noise:+.2f} / {greedy.bias / world.noise:+.2f} noises, repeats {ours.repeats:.1f}",
        flush=True,
    )
    return ours, greedy


def _mean(nights: list[Night]) -> Night:
    return Night(*(fmean(column) for column in zip(*nights, strict=True)))


def steady(effects: list[float], nights: int) -> list[bool]:
    met, pairs = [], []
    for noise in NOISES:
        ours, greedy = compare("Steady", World(effects, noise), nights)
        idle, _ = compare("30 edits that do nothing", World([0.0], noise, edits=30), nights)
        pairs.append((ours, greedy))
        met += [
            report("  true gain, over greedy's", [ours.gain / greedy.gain], least=0.9),
            report("  false keeps, over greedy's", [ours.false_keeps / greedy.false_keeps], most=0.5),
            report("  bias of the reported best, in noises", [abs(ours.bias) / noise], most=0.25),
            report("  keeps among 30 edits that do nothing", [idle.false_keeps], most=0.5),
        ]
    ours, greedy = (_mean(list(rule)) for rule in zip(*pairs, strict=True))
    return [
        *met,
        report("False keeps at all noises, over greedy's", [ours.false_keeps / greedy.false_keeps], most=1 / 3),
    ]


def rough(effects: list[float], nights: int) -> list[bool]:
    world, met = World(effects, 0.0, slow_share=0.05, lucky_share=0.01, drift=0.0003), []
    for noise in NOISES:
        ours, greedy = compare("Outliers and drift", replace(world, noise=noise), nights)
        met.append(report("  true gain, over greedy's", [ours.gain / greedy.gain], least=1.0))
    return met


def speed(runs: int) -> bool:
    """Each history is new to `believe`, so its cache is no help."""
    milliseconds = []
    for seed in range(5):
        dice = random.Random(seed)
        history = [Observation(dice.gauss(1, 0.001), "discard" if run % 40 else "repeat") for run in range(runs)]
        history[runs // 2] = Observation(0.998, "keep")  # the worst case: a full window on each side
        start = time.perf_counter()
        believe(history)
        milliseconds.append(1000 * (time.perf_counter() - start))
    return report(f"believe on {runs:,} runs, ms", milliseconds, most=30)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="the results.tsv whose effects the targets are set on")
    parser.add_argument("others", type=Path, nargs="*", help="more logs, reported on a fifth as many nights")
    parser.add_argument("--nights", type=int, default=1000)
    args = parser.parse_args()
    effects = read_effects(args.log)
    met = [*steady(effects, args.nights), *rough(effects, args.nights), speed(1_000), speed(10_000)]
    for path in args.others:
        for noise in OTHER_NOISES:
            compare(path.name, World(read_effects(path), noise), max(1, args.nights // 5))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
