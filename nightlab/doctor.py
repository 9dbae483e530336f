"""`nightlab doctor`: tries each thing that a night needs, and says how to fix what fails."""

import importlib.metadata
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from nightlab.agents.agent import Call
from nightlab.agents.choice import make_agent
from nightlab.agents.workshop import Workshop
from nightlab.corpus.store import Corpus, open_corpus, unigram_counts
from nightlab.device import find_device
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.repository import Repository
from nightlab.referee.arena import Arena, make_arena
from nightlab.referee.judge import judge
from nightlab.settings import load_settings
from nightlab.template import TEMPLATE
from nightlab.text import last_lines, say

LEAST_FREE_GB = 5
HARDWARE_ONLY = b'print("kernel:", find_hardware(Knobs().head_size).attend.__name__)'


class Doctor:
    """Each check returns what it found, or raises LabError with the fix."""

    def __init__(self, lab: Lab, flags: Mapping[str, object]) -> None:
        self._lab, self._flags = lab, flags

    def examine(self) -> bool:
        checks: list[Callable[[], str]] = [
            *(self.packages, self.lab, self.cache, self.device, self.sandbox),
            *(self.attention, self.compiler, self.data, self.agent),
        ]
        return self._report(self.settings) and sum(not self._report(check) for check in checks) == 0

    def _report(self, check: Callable[[], str]) -> bool:
        try:
            works, finding = True, check()
        except (LabError, OSError) as error:
            works, finding = False, str(error)
        say(f"{'ok' if works else 'FIX':<4}{check.__name__:<11}" + finding.replace("\n", "\n" + " " * 15))
        return works

    def settings(self) -> str:
        self._settings = load_settings(self._lab.root, **self._flags)
        return f"budget {self._settings.budget:g} s"

    def packages(self) -> str:
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("nightlab", "torch"))
        return f"{versions}, in {sys.executable}"

    def lab(self) -> str:
        self._lab.check_is_lab()
        commit = Repository(self._lab.root).commit_named("HEAD")
        if not os.access(self._lab.root, os.W_OK):
            raise LabError(f"{self._lab.root} can't be written by this user.")
        return f"{self._lab.root}, at {commit[:7]}"

    def cache(self) -> str:
        folder = self._settings.cache
        try:
            folder.mkdir(parents=True, exist_ok=True)
            free = shutil.disk_usage(folder).free / 1e9 * os.access(folder, os.W_OK)
        except OSError:
            free = 0
        if free < LEAST_FREE_GB:
            raise LabError(f"{folder} can take only {free:.1f} GB. Set `cache` to a writable folder with more room.")
        return f"{folder}, {free:.0f} GB free"

    def device(self) -> str:
        return str(self._arena.device)

    def sandbox(self) -> str:
        if self._settings.sandbox == "on":
            self._arena.require_sandbox()
        return self._arena.describe_sandbox().removeprefix("sandbox: ")

    def attention(self) -> str:
        lines = self._trial_run.splitlines()
        passed_over = [line.removeprefix("attention: ") for line in lines if line.startswith("attention: load_")]
        chosen = [line.partition(": ")[2] for line in lines if line.startswith(("attention: ", "kernel: "))]
        return "\n".join([chosen[len(passed_over)], *passed_over])

    def compiler(self) -> str:
        if complaint := [line for line in self._trial_run.splitlines() if "uncompiled" in line]:
            raise LabError(f"{complaint[0]}\nInstall g++ and Python's headers; on macOS, `xcode-select --install`.")
        return "not used on this device" if self._arena.device.kind == "mps" else "torch.compile works"

    def data(self) -> str:
        name = self._settings.data or self._arena.device.profile.data
        if name in ("climbmix", "tinystories"):
            return f"{name}, not tried here: `python prepare.py` downloads and checks it"
        return f"{name}, {unigram_counts(open_corpus(name, self._settings).public).sum():,} training tokens"

    def agent(self) -> str:
        self._lab.check_is_lab()
        agent = make_agent(self._settings, Workshop(self._lab.root, Repository(self._lab.root).files, list))
        program = self._lab.read_program()
        return f"{agent.name}. {agent.check(program, self._lab.script.read_bytes(), self._arena.device.kind, Call())}"

    @cached_property
    def _arena(self) -> Arena:
        nothing = Path(os.devnull)
        corpus = Corpus("", nothing, "", public=nothing)
        return make_arena(self._settings, find_device(self._settings.device), corpus, self._lab)

    @cached_property
    def _trial_run(self) -> str:
        """The log of the supplied train.py's own choice of kernel and compiler, made in the sandbox."""
        log = judge((TEMPLATE / "train.py").read_bytes().replace(b"main(Knobs())", HARDWARE_ONLY), self._arena).log
        if "kernel: " not in log:
            advice = "If that is a refused file, move it beside this Python, or set `sandbox: off`."
            raise LabError(f"A trial run failed:\n{last_lines(log, 5)}\n{advice}")
        return log
