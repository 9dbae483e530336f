"""Throw-away labs, and whether their records agree."""

import subprocess
import sys
from pathlib import Path

from bench.common import ROOT
from nightlab.lab import Lab
from nightlab.night.init import init_lab
from nightlab.night.opening import incumbent_of
from nightlab.night.repository import Repository
from nightlab.record.ledger import Ledger, Run, experiments
from nightlab.record.results import render

NIGHTLAB = str(Path(sys.executable).with_name("nightlab"))
INSTANT = (ROOT / "bench/instant.py").read_text()
TAG = "bench"


def make_lab(folder: Path, script: str, program: str | None = None) -> Lab:
    init_lab(folder)
    lab = Lab(folder)
    lab.script.write_text(script)
    if program is not None:
        lab.program.write_text(program)
    Repository(folder).run("commit", "--all", "--allow-empty", "--message", "Set the bench up")
    return lab


def start_night(lab: Lab, *flags: object, command: str = "run", own_group: bool = False) -> subprocess.Popen[bytes]:
    words = [NIGHTLAB, command, "--tag", TAG, *map(str, flags)]
    with (lab.root / "run.log").open("ab") as log:
        return subprocess.Popen(words, cwd=lab.root, stdout=log, stderr=log, start_new_session=own_group)


def runs_of(lab: Lab) -> list[Run]:
    if not lab.ledger.exists():
        return []
    with Ledger(lab.ledger) as ledger:
        return ledger.runs(TAG)


def disagreements(lab: Lab) -> list[str]:
    runs, git = runs_of(lab), Repository(lab.root)
    shown, pinned = experiments(runs), git.run("rev-list", "--all").decode().split()
    history = git.run("rev-list", "--reverse", f"{runs[0].commit}..autoresearch/{TAG}").decode().split()
    checks = {
        "results.tsv is not the ledger": lab.results.read_bytes() == render(shown),
        "the branch is not at the incumbent": git.find(f"autoresearch/{TAG}") == incumbent_of(runs).commit,
        "the branch is not the keeps": history == [run.commit for run in runs[1:] if run.status == "keep"],
        "an experiment is recorded twice": len({run.description for run in shown}) == len(shown),
        "a commit is lost": {run.commit for run in runs} <= set(pinned),
        "results.tsv was taken for a stranger's": not (lab.state / "archive").exists(),
    }
    return [fault for fault, holds in checks.items() if not holds]
