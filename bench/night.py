"""The loop's targets: surviving kills, stopping when told, staying small, and keeping the device busy.

Settings come from NIGHTLAB_*.
"""

import contextlib
import itertools
import os
import random
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import typer

from bench.common import ROOT, report
from bench.labs import INSTANT, TAG, disagreements, make_lab, runs_of, start_night
from nightlab.errors import LabError, reporting_errors
from nightlab.files import entries_under
from nightlab.lab import Lab
from nightlab.night.control import stop_night
from nightlab.record.ledger import Ledger, experiments

# Every edit is new, some are gains, and one in ten crashes and is not repaired.
QUICK_AGENT = """
import random, re, sys
text, label = open("train.py").read(), random.getrandbits(48)
if "Your edit gave no score" not in sys.stdin.read():
    strength = float(re.search("STRENGTH = (.*)", text)[1])
    text = re.sub("STRENGTH = .*", f"STRENGTH = {strength + random.uniform(-0.05, 0.005)}", text)
    open("train.py", "w").write(text + "1 / 0\\n" * (label % 10 == 0))
print("edit", label)
"""
SLOW_AGENT = """
import random, sys, time
from nightlab.agents.knobs import read_knobs, write_knobs
time.sleep(float(sys.argv[1]))
script, name = open("train.py", "rb").read(), random.choice(["head_lr", "matrix_lr", "scalar_lr"])
old = read_knobs(script, sys.argv[2])[name]
new = float(f"{old * random.uniform(0.6, 1.7):.3g}")
open("train.py", "wb").write(write_knobs(script, sys.argv[2], {name: new}))
print(name, old, "->", new)
"""
PATIENCE = 10  # seconds, for a command that is told to stop

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def agent(program: str, *arguments: object) -> str:
    return "cmd:" + shlex.join([sys.executable, "-c", program, *map(str, arguments)])


def kill_again_and_again(lab: Lab, kills: int, seed: int) -> list[str]:
    """What went wrong. One kill in five comes during start-up, and the rest once the loop is at work."""
    rng, faults, interrupted = random.Random(seed), [], set()
    for _ in range(kills):
        before = runs_of(lab)
        lab.live.unlink(missing_ok=True)
        night = start_night(lab, "--agent", agent(QUICK_AGENT))
        is_early = rng.random() < 0.2
        while not is_early and not lab.live.exists() and night.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 1))
        family = psutil.Process(night.pid).children(recursive=True) if rng.random() < 0.3 else []  # as in a reboot
        faults += [f"it ended by itself with {night.returncode}"] * (night.poll() is not None)
        night.kill()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        night.wait()
        faults += ["a recorded run changed"] * (runs_of(lab)[: len(before)] != before)
        if lab.ledger.exists():
            with Ledger(lab.ledger) as ledger:
                interrupted |= {edit.description for edit in ledger.under_way(TAG)}
    last = len(experiments(runs_of(lab))) + 1
    faults += ["it did not resume"] * bool(
        start_night(lab, "--agent", agent(QUICK_AGENT), "--experiments", last).wait()
    )
    recorded = {run.description for run in experiments(runs_of(lab))}
    print(f"{len(recorded)} experiments, of which {len(interrupted)} were interrupted")
    return faults + [f"{each} was not run again" for each in interrupted - recorded] + disagreements(lab)


@app.command()
def kills(count: int = 200, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        faults = kill_again_and_again(make_lab(Path(folder), INSTANT, ""), count, seed)
    print(*faults, sep="\n")
    raise typer.Exit(not report(f"faults after {count} kills", [len(faults)], most=0))


def interrupt_again_and_again(lab: Lab, count: int, seed: int) -> list[str]:
    """What went wrong. In turn: Ctrl-C to a night's process group, SIGTERM to a night, and Ctrl-C to a `try`."""
    rng, faults, log = random.Random(seed), [], lab.root / "run.log"
    start_night(lab, "--agent", agent(QUICK_AGENT), "--experiments", 1).wait()
    for name in itertools.islice(itertools.cycle(["Ctrl-C", "SIGTERM", "try"]), count):
        log.write_bytes(b"")
        lab.script.write_text(INSTANT.replace("SECONDS = 0", "SECONDS = 600") if name == "try" else INSTANT)
        flags = ("-m", "endless") if name == "try" else ("--agent", agent(QUICK_AGENT))
        process = start_night(lab, *flags, command="try" if name == "try" else "run", own_group=True)
        while b"device: " not in log.read_bytes() and process.poll() is None:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 1) ** 2)
        os.kill(*((process.pid, signal.SIGTERM) if name == "SIGTERM" else (-process.pid, signal.SIGINT)))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE)
        if process.returncode not in (0, 130) or lab.holder() or b"Traceback" in log.read_bytes():
            faults.append(f"{name}: status {process.returncode}, holder {lab.holder()}\n{log.read_text()[-3000:]}")
        stop_night(lab)
        process.kill()
        process.wait()
    lab.script.write_text(INSTANT)
    start_night(lab, "--experiments", 0).wait()
    return faults + disagreements(lab)


@app.command()
def interrupts(count: int = 200, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        faults = interrupt_again_and_again(make_lab(Path(folder), INSTANT, ""), count, seed)
    print(*faults, sep="\n")
    raise typer.Exit(not report(f"faults after {count} interruptions", [len(faults)], most=0))


@app.command()
def endurance(count: int = 1000, search: bool = False) -> None:
    """The supervisor's cost is all of the time outside the runs' own processes, the agent's included."""
    with tempfile.TemporaryDirectory() as folder:
        lab = make_lab(
            Path(folder), INSTANT, "```search\nstrength: {low: 0.1, high: 1.0}\nlabel: {low: 0, high: 9999}\n```"
        )
        night = start_night(lab, "--agent", "search" if search else agent(QUICK_AGENT), "--experiments", count)
        supervisor, samples = psutil.Process(night.pid), []
        while night.poll() is None:
            with contextlib.suppress(psutil.Error):
                samples.append((supervisor.memory_info().rss / 1e6, supervisor.num_fds()))
            time.sleep(1)
        if night.returncode or disagreements(lab):
            raise LabError(f"{disagreements(lab)}\n{(lab.root / 'run.log').read_text()[-2000:]}")
        runs, tenth = runs_of(lab), max(1, len(samples) // 10)
        disk = sum(512 * status.st_blocks for _, status in entries_under(folder))
        with Ledger(lab.ledger) as ledger:
            own = [ledger.outcome(run).get("script_seconds", 0) for run in runs]
    costs = [b.finished - a.finished - run for (a, b), run in zip(itertools.pairwise(runs), own[1:], strict=True)]
    early, late = (list(zip(*part, strict=True)) for part in (samples[tenth : 2 * tenth], samples[-tenth - 1 : -1]))
    print(f"{len(runs)} runs; memory {statistics.median(early[0]):.0f} MB early, {statistics.median(late[0]):.0f} late")
    met = [
        report("supervisor's seconds for a run, last tenth", costs[-len(costs) // 10 :], most=0.3),
        report("memory, late over early", [statistics.median(late[0]) / statistics.median(early[0])], most=1.1),
        report("most descriptors, late less early", [max(late[1]) - max(early[1])], most=3),
        report("disk for a run, KB", [disk / len(runs) / 1e3], most=100),
    ]
    raise typer.Exit(not all(met))


@app.command()
def duty(folder: Path, count: int = 3, budget: float = 300, thinking: float = 120, device: str = "cpu") -> None:
    """Runs train.py in a new lab, which is kept. The clock runs from the end of the baseline, which compiles."""
    lab = make_lab(folder, (ROOT / "train.py").read_text())
    flags = ("--experiments", count, "--budget", budget, "--device", device)
    if start_night(lab, "--agent", agent(SLOW_AGENT, thinking, device), *flags).wait():
        raise LabError(f"The night failed. See {folder / 'run.log'}")
    first, *runs = runs_of(lab)
    share = sum(run.training_seconds for run in runs) / (runs[-1].finished - first.finished)
    raise typer.Exit(not report(f"% of wall time spent training, {len(runs)} runs", [100 * share], least=92))


if __name__ == "__main__":
    with reporting_errors():
        app()
