"""The `search` agent: Optuna moves one or two of the incumbent's knobs at a time."""

import math
import random
import shutil

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from nightlab.agents.agent import Brief, Call, Finished, Proposal
from nightlab.agents.knobs import Value, read_knobs, write_knobs
from nightlab.agents.ranges import read_ranges
from nightlab.errors import LabError
from nightlab.text import note

CODING_AGENTS = ("claude", "codex", "gemini", "opencode", "aider")
TRIALS_MODELLED = 300  # the latest: TPE's cost grows with them, and old ones had another incumbent
ATTEMPTS = 60


class SearchAgent:
    name = "search"

    def __init__(self, seed: int | None) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._random = random.Random(seed)
        self._valid_program = ""
        self._knobs_of: dict[str, dict[str, Value]] = {}

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        ranges = read_ranges(program, device, read_knobs(script, device))
        if not ranges:
            raise LabError("`search` has nothing to tune: no knob of train.py is in program.md's `search` block.")
        self._valid_program = program
        installed = ", ".join(filter(shutil.which, CODING_AGENTS))
        others = f"Installed here, for use with --agent cmd:...: {installed}." if installed else ""
        return (
            f"It writes no code and spends no money: it tunes {', '.join(ranges)}, "
            f"within the ranges in program.md. {others or 'No coding agent is installed.'}"
        )

    def guesses(self, brief: Brief) -> list[str]:
        try:
            return [self.propose(brief, Call()).description]
        except Finished:
            return []

    def propose(self, brief: Brief, call: Call) -> Proposal:
        current = read_knobs(brief.script, brief.device)
        try:
            ranges = read_ranges(brief.program, brief.device, current)
            self._valid_program = brief.program
        except LabError as error:  # a slip in a running night's brief must not end the night
            note(f"{error} Going on with the earlier ranges.")
            ranges = read_ranges(self._valid_program, brief.device, current)
        for key in {trial.script for trial in brief.trials} - self._knobs_of.keys():
            self._knobs_of[key] = read_knobs(brief.read_script(key), brief.device)
        history = [(self._knobs_of[trial.script], trial.val_bpb) for trial in brief.trials]
        tried = [current, *(knobs for knobs, _ in history)]
        study = self._study(history[-TRIALS_MODELLED:], ranges)

        # Each knob first moves alone, in the order of program.md.
        unmoved = [name for name in ranges if all(knobs.get(name, current[name]) == current[name] for knobs in tried)]
        for attempt in range(ATTEMPTS if ranges else 0):
            if attempt // 4 < len(unmoved):
                names = [unmoved[attempt // 4]]
            else:
                names = self._random.sample(list(ranges), self._random.randint(1, min(2, len(ranges))))
            if attempt == ATTEMPTS // 2:  # the model's favourites have all been tried
                study = self._study([], ranges)
            asked = study.ask({name: ranges[name] for name in names}).params
            values = {name: _rounded(asked[name], ranges[name]) for name in names}
            changes = {name: value for name, value in values.items() if value != current[name]}
            if current | changes not in tried:
                description = ", ".join(f"{name} {current[name]} -> {new}" for name, new in changes.items())
                return Proposal(write_knobs(brief.script, brief.device, changes), description)
        raise Finished("`search` has tried every setting within the ranges in program.md.")

    def _study(
        self, history: list[tuple[dict[str, Value], float | None]], ranges: dict[str, BaseDistribution]
    ) -> optuna.Study:
        seed = self._random.getrandbits(31)
        sampler = optuna.samplers.TPESampler(n_startup_trials=4, multivariate=False, seed=seed)
        study = optuna.create_study(sampler=sampler)
        for knobs, val_bpb in history:
            params = {name: knobs[name] for name in ranges if name in knobs and _holds(ranges[name], knobs[name])}
            distributions = {name: ranges[name] for name in params}
            # TPE ignores failed trials, so a crash counts as the worst score.
            value = math.inf if val_bpb is None else val_bpb
            study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=value))
        return study


def _holds(span: BaseDistribution, value: Value) -> bool:
    if isinstance(span, CategoricalDistribution):
        return value in span.choices
    assert isinstance(span, FloatDistribution | IntDistribution)
    is_right_kind = isinstance(value, int) or (isinstance(value, float) and isinstance(span, FloatDistribution))
    return is_right_kind and span.low <= float(value) <= span.high


def _rounded(value: Value, span: BaseDistribution) -> Value:
    """Three digits, unless that leaves the range: more would only clutter train.py."""
    short = float(f"{value:.3g}") if isinstance(span, FloatDistribution) else value
    return short if _holds(span, short) else value
