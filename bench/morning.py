"""The speed of `board` and of the report, on made-up nights: python -m bench.morning"""

import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from bench.common import report
from nightlab.lab import Lab
from nightlab.night.init import init_lab
from nightlab.night.morning import Reporter
from nightlab.night.repository import Repository
from nightlab.record.ledger import Ledger, NightRecord, Run
from nightlab.record.results import COLUMNS
from nightlab.referee.outcome import Outcome
from nightlab.referee.sandbox.probe import PROTECTIONS

NIGHTLAB = str(Path(sys.executable).with_name("nightlab"))
TAG, NOISE, TRIALS = "made-up", 0.001, 5
LOG = "".join(f"step {step:05} | loss 3.141593 | 1,234,567 tokens/s | 123 s left\n" for step in range(600))[-(2**15) :]


def made_up_night(lab: Lab, ledger: Ledger, count: int) -> Iterator[Run]:
    """Adds runs one by one, each with a real commit, a full curve and a log of the largest size."""
    git, rng = Repository(lab.root), random.Random(0)
    start = git.commit_named("HEAD")
    night = NightRecord(TAG, {"budget": "300"}, {}, "builtin", git.script_in(start))
    level, best = 1.0, ""
    for number, commit in enumerate([start, *_commits(git, start, count - 1)]):
        effect = rng.gauss(0.002, 0.0015) if number else 0
        score = level + effect + rng.gauss(0, NOISE)
        is_kept, crashes = score < level - NOISE or not number, number > 0 and rng.random() < 0.03
        change = score - level if number else None
        level += effect if is_kept and not crashes else 0
        run = Run(
            tag=TAG,
            proposer="search" if number else "baseline",
            commit=commit,
            script=commit,
            parent=best,
            description=f"made-up edit {number}: raise the learning rate of the embeddings, and shorten the warm-up",
            status="crash" if crashes else "keep" if is_kept else "discard",
            verdict=f"Made up: {score:.6f} against the incumbent's {level:.6f}, where the noise is {NOISE:.6f}.",
            training_seconds=300,
            total_seconds=320,
            finished=1.8e9 + 325 * number,
        )
        run = replace(run, level=level, level_sd=NOISE / 2, noise=NOISE, gain=1 - level, gain_sd=NOISE)
        curve = [(1.5 * at, round(3 * score + 5 / math.sqrt(at + 1) + rng.gauss(0, 0.01), 4)) for at in range(200)]
        outcome = Outcome("crash" if crashes else "ok", protections=tuple(PROTECTIONS), curve=curve, log=LOG)
        yield ledger.add(night, run if crashes else replace(run, val_bpb=score, change=change), asdict(outcome))
        best = commit if run.status == "keep" else best


def _commits(git: Repository, parent: str, count: int) -> list[str]:
    """Each changes one line of the lab's train.py."""
    lines, stream = git.read(git.script_in(parent)).split(b"\n"), []
    for number in range(1, count + 1):
        at = number % len(lines)
        script = b"\n".join([*lines[:at], b"%s  # edit %d" % (lines[at], number), *lines[at + 1 :]])
        stream.append(
            b"commit refs/made-up\nmark :%d\ncommitter N <n@example.org> 0 +0000\ndata 0\nfrom %s\n"
            b"M 644 inline train.py\ndata %d\n%s\n\nget-mark :%d\n"
            % (number, parent.encode(), len(script), script, number)
        )
    return git.run("fast-import", "--quiet", stdin=b"".join(stream)).decode().split()


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on the PATH, else Playwright's own."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _command(folder: Path, *arguments: str, trials: int = TRIALS) -> list[float]:
    def run() -> None:
        subprocess.run([NIGHTLAB, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    return [_seconds(run) for _ in range(trials)]


def _time_board(folder: Path) -> Iterator[bool]:
    rng = random.Random(0)
    for count, most in ((126, 0.5), (100_000, 2)):
        rows = [
            f"{rng.getrandbits(28):07x}\t{rng.gauss(1, 0.01):.6f}\t44.0\t{rng.choice(['keep', *['discard'] * 4])}\t"
            f"matrix LR 0.04 → {rng.random():.3f}, with a shorter warm-up and more weight decay"
            for _ in range(count)
        ]
        (folder / "file.tsv").write_text("\n".join(["\t".join(COLUMNS), *rows]), "utf-8")
        for flags in (["--noise", "0.001"], ["--json"]):
            yield report(
                f"board {flags[0]}, {count:,} rows (s)", _command(folder, "board", "file.tsv", *flags), most=most
            )


def _time_night(lab: Lab) -> Iterator[bool]:
    with Ledger(lab.ledger) as ledger:
        reporter, updates = Reporter(lab, Repository(lab.root), ledger, TAG), []
        for count, _ in enumerate(made_up_night(lab, ledger, 2000), 1):
            if 980 <= count <= 1000:
                updates.append(1000 * _seconds(reporter.update))
        report("first update of the page, 980 runs (ms)", updates[:1])
        yield report("later updates, to 1,000 runs (ms)", updates[1:], most=60)
        tracemalloc.start()
        reporter = Reporter(lab, Repository(lab.root), ledger, TAG)
        reporter.update()
        report("memory kept between updates, 2,000 runs (MB)", [tracemalloc.get_traced_memory()[0] / 1e6])
        tracemalloc.stop()
    yield report("board, night of 2,000 runs (s)", _command(lab.root, "board"), most=0.5)
    report("report, 2,000 runs (s)", _command(lab.root, "report", trials=2))
    report("size of its page (MB)", [(lab.root / "report.html").stat().st_size / 1e6])


def _time_opening(page: Path) -> bool:
    def open_page() -> None:
        tab.goto(page.as_uri())
        tab.wait_for_selector("#progress .best", state="attached")
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    times = []
    with chromium() as browser:
        for _ in range(TRIALS):
            with browser.new_page() as tab:
                times.append(_seconds(open_page))
    return report("opening it in Chromium (s)", times, most=2)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        init_lab(lab.root)
        lab.make_state()
        sys.exit(not all([*_time_board(lab.root), *_time_night(lab), _time_opening(lab.root / "report.html")]))


if __name__ == "__main__":
    main()
