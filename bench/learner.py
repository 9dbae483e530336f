"""The learner's targets: python -m bench.learner SUBJECTS [score] [forgetting] [seeds] [pool] [full]

SUBJECTS is a folder with one .txt file for each subject.
"""

import json
import lzma
import math
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import Any

import pyppmd
import torch

from bench.common import report
from bench.labs import NIGHTLAB
from nightlab.device import find_device, usable_cores
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.probe.arms import DEFAULT, Base, dense_like
from nightlab.learner.probe.findings import Result, Trial
from nightlab.learner.probe.material import Material
from nightlab.learner.probe.plan import Plan
from nightlab.learner.recipe import PRESETS, Recipe
from nightlab.learner.store import Store
from nightlab.learner.stream import Stream
from nightlab.learner.subjects import gather
from nightlab.learner.utilisation import matmul_rate

HELD_OUT, MINUTES = 2**15, 10  # from the end of each file
MORE_SEEDS, KEENEST = (2, 3), ("uniform", "trunk 0.1x", "frozen working set", "replay 5%")
SMALL = PRESETS["small"]
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "xz -9e": lambda text: lzma.compress(text, preset=9 | lzma.PRESET_EXTREME),
    "PPMd, order 8": lambda text: pyppmd.compress(text, max_order=8, mem_size=2**30),
}


def score(subjects: Path, folder: Path) -> bool:
    texts = {path.stem: path.read_bytes() for path in sorted(subjects.glob("*.txt"))}
    _put(folder / "val", {name: text[-HELD_OUT:] for name, text in texts.items()})
    train = {name: text[:-HELD_OUT] for name, text in texts.items()}
    bpb, facts, speed = _train(folder, "small", SMALL, train, f"--minutes={MINUTES}", "--passes=9")
    read = {name: (text * 9)[: facts["subjects"][name]] for name, text in train.items()}
    dense, *_ = _train(folder, "dense", dense_like(SMALL, facts["depth"]), read)
    rivals = {name: _primed(compress, read, texts) for name, compress in COMPRESSORS.items()}
    for name, values in (rivals | {"dense": dense}).items():
        report(f"bits per byte, {name}", values)
    is_fast = report("bytes a second, small", [speed], least=10_000)
    return report("bits per byte, small", bpb, most=mean(rivals["xz -9e"])) and is_fast


def forgetting(subjects: Path, folder: Path) -> bool:
    findings = _command("probe", subjects, "--full", "--seed=0", "-o", folder / "probe.png")
    print(findings["claims"])
    return all([_keeps_what_it_knew(trial) for trial in findings["trials"]])  # noqa: C419  # each prints


def seeds(subjects: Path, folder: Path) -> bool:
    """The full probe's test of the default on two more seeds, beside only the arms that gain most."""
    with ProcessPoolExecutor(len(MORE_SEEDS), get_context("spawn")) as processes:
        found = list(processes.map(partial(_probe_briefly, subjects, folder), MORE_SEEDS))
    trials = [Trial(subject=name, results=[each for seed in found for each in seed[name]]) for name in found[0]]
    return all([_keeps_what_it_knew(trial.model_dump()) for trial in trials])  # noqa: C419


def _probe_briefly(subjects: Path, folder: Path, seed: int) -> dict[str, list[Result]]:
    torch.set_num_threads(max(1, usable_cores() // len(MORE_SEEDS)))
    plan, device = Plan.of("small", [], True, 1, None, None), torch.device(find_device("auto").kind)
    material = Material.of(gather([subjects], folder, is_each_file_a_subject=True), [], True, plan.arm_bytes)
    base = Base.train(plan.recipe, material, plan.base_bytes, seed, Store(folder / str(seed)), device)
    arms = [(DEFAULT, 1.0), *((arm, rate) for arm, rate in plan.arms if arm.name in KEENEST and rate > 0.1)]
    results = defaultdict(list)
    for (arm, rate), name in product(arms, material.new):
        results[name].append(each := base.run(arm, rate, name, plan.arm_bytes))
        figures = f"gain {each.gain:.3f}, forgetting {each.forgetting:.4f}, worst {each.worst:.3f}"
        print(f"seed {seed}, {name}, {arm.name} at rate {rate:g}: {figures}", flush=True)
    return results


def _keeps_what_it_knew(trial: dict[str, Any]) -> bool:
    name, default = trial["subject"], [each for each in trial["results"] if each["arm"] == "default"]
    print(f"{name}: {trial['void'] or 'the test is valid'}, with a best gain of {trial['best_gain']:.3f}")
    shares = [each["gain"] / trial["best_gain"] for each in default]
    has_learned = report(f"{name}: share of the best gain", shares, least=0.8) and not trial["void"]
    return report(f"{name}: forgetting", [each["forgetting"] for each in default], most=0.03) and has_learned


def pool(subjects: Path, folder: Path) -> bool:
    """Each size in turn, twice. The trial slot has gone round the pool before the clock starts."""
    runs: dict[int, list[dict[str, float]]] = {SMALL.founders: [], 10 * SMALL.founders: []}
    for size in 2 * list(runs):
        runs[size].append(
            _alone(SMALL.changed(founders=size), subjects, folder / f"{size} {len(runs[size])}", 200, 400)
        )
        print(size, runs[size][-1])
    pairs = list(zip(*runs.values(), strict=True))
    is_small = report("memory with ten times the pool", [b["memory"] / a["memory"] for a, b in pairs], most=1.2)
    return (
        report("step time with ten times the pool", [a["speed"] / b["speed"] for a, b in pairs], most=1.2) and is_small
    )


def full(subjects: Path, folder: Path) -> bool:
    is_gpu = find_device("auto").kind == "cuda"
    run = _alone(PRESETS["full"], subjects, folder, *((20, 200) if is_gpu else (2, 8)))
    print(run)
    is_met = report("full: share of the matmul rate", [run["flops"] / run["matmul_rate"]], least=0.5)
    if not is_gpu:
        return is_met
    # The most that it can need: every pass, on the second half of the longest window.
    longest = PRESETS["full"].changed(depth_cap=0, halt_at=1, context_start=PRESETS["full"].context_end)
    return report("full: GB on the GPU", [_alone(longest, subjects, folder, 2, 2)["gpu"]], most=8) and is_met


def _alone(*arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_time_steps, *arguments).result()


def _time_steps(recipe: Recipe, subjects: Path, folder: Path, untimed: int, timed: int) -> dict[str, float]:
    learner = Learner(first_state(recipe, "bench", 0), Store(folder), torch.device(find_device("auto").kind))
    state, texts = learner.state, gather([subjects], folder, is_each_file_a_subject=True)
    stream, depths, began, read = Stream(state, texts, {}, 1, ""), [], 0.0, 0
    learner.network.register_forward_hook(
        lambda _, __, visits: depths.append(sum(len(each.routed) for each in visits) / len(visits[0].routed))
    )
    for step in range(untimed + timed):
        if step == untimed:
            began, read = time.perf_counter(), state.read
            depths.clear()
        stretch = stream.take(learner.appetite)
        learner.learn(stretch.symbols, stretch.subject)
    speed = (state.read - read) / (time.perf_counter() - began)
    return {
        "speed": speed,
        "depth": mean(depths),
        "flops": speed * recipe.training_flops(mean(depths), seen=state.context / 2),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
        "gpu": torch.cuda.max_memory_reserved() / 1e9 if learner.device.type == "cuda" else 0,
        "disk_loads": learner.pool.loads["disk"],
        "matmul_rate": matmul_rate(learner),
    }


def _put(folder: Path, texts: dict[str, bytes]) -> None:
    for name, text in texts.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "text").write_bytes(text)


def _train(
    folder: Path, name: str, recipe: Recipe, texts: dict[str, bytes], *flags: str
) -> tuple[list[float], Any, float]:
    _put(train := folder / f"for {name}", texts)
    flags += tuple(f"--set={key}={value}" for key, value in recipe if value != getattr(SMALL, key))
    outcome = _command(
        "read", train, "--held-out", folder / "val", "--weights", folder / name, "--save", "--seed=0", *flags
    )
    facts = _command("info", "--weights", folder / name)
    print(
        name, {key: facts[key] for key in ("bytes_read", "parameters", "births", "deaths", "depth", "context", "pace")}
    )
    return [each["after"] / math.log(2) for each in outcome["subjects"]], facts, outcome["bytes"] / outcome["seconds"]


def _primed(compress: Callable[[bytes], bytes], read: dict[str, bytes], texts: dict[str, bytes]) -> list[float]:
    """What each held-out text adds to all that the learner read, with its own subject last, where it helps most."""

    def added(name: str) -> float:
        primer = b"".join(read[each] for each in sorted(read, key=lambda each: each == name))
        return 8 * (len(compress(primer + texts[name][-HELD_OUT:])) - len(compress(primer))) / HELD_OUT

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(added, texts))


def _command(*arguments: object) -> Any:
    command = [str(each) for each in (NIGHTLAB, "learner", *arguments, "--json")]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(subjects: Path, names: list[str]) -> bool:
    parts: dict[str, Callable[[Path, Path], bool]] = {
        each.__name__: each for each in (score, forgetting, seeds, pool, full)
    }
    results = []
    for name in names or parts:
        with tempfile.TemporaryDirectory() as folder:
            results.append(parts[name](subjects, Path(folder)))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else __doc__)
