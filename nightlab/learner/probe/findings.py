"""What the probe measured, and what may be claimed from it. Losses are in nats a byte."""

from collections import defaultdict
from statistics import mean

import numpy as np
from pydantic import BaseModel, Field, computed_field

from nightlab.learner.describing import sized, table
from nightlab.text import one_line

QUALIFYING, LEARNING = 0.8, 0.5  # shares of the best gain
LEAST_BEST_GAIN, LEAST_DAMAGE = 0.3, 0.1  # below these, the test can't tell the arms apart
MOST_FORGETTING, MOST_FOR_A_SUBJECT = 0.03, 0.06
RESAMPLES = 2000


class Point(BaseModel):
    gain: float
    forgetting: float


class Result(Point):
    """Of one arm at one rate, on the test text."""

    arm: str
    rate: float  # as a multiple of the base's
    seed: int
    worst: float  # the largest rise of an old subject
    dev: Point
    curve: list[Point]  # after an eighth, a quarter and a half, on the start of the test text
    stream_loss: float
    experts_touched: int
    seconds: float
    rises: list[list[float]] = Field(exclude=True)  # of each old subject's passages


class Trial(BaseModel):
    """Every arm, on one new subject. Rates and the best arm are chosen on the dev text, over all seeds."""

    subject: str
    results: list[Result]

    def groups(self) -> dict[tuple[str, float], list[Result]]:
        groups = defaultdict(list)
        for result in self.results:
            groups[result.arm, result.rate].append(result)
        return groups

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        curves = defaultdict(list)
        for (arm, _), seeds in self.groups().items():
            curves[arm].append((_gain(seeds), _forgetting(seeds)))
        return curves

    def best(self) -> list[Result]:
        return max(self.groups().values(), key=_dev_gain)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_gain(self) -> float:
        return _gain(self.best())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def void(self) -> str | None:
        """Why nothing can be concluded."""
        if not self.best_gain >= LEAST_BEST_GAIN:
            return f"no arm gained {LEAST_BEST_GAIN}"
        if not _forgetting(self.groups()["uniform", self.best()[0].rate]) >= LEAST_DAMAGE:
            return f"at the best arm's rate, even a uniform rate forgot less than {LEAST_DAMAGE}"
        return None

    def matched(self, arm: str, share: float) -> list[Result] | None:
        """The arm at the rate that forgets least while gaining this share of the best."""
        rates = [seeds for (name, _), seeds in self.groups().items() if name == arm]
        able = [seeds for seeds in rates if _dev_gain(seeds) >= share * _dev_gain(self.best())]
        return min(able, key=lambda seeds: mean(each.dev.forgetting for each in seeds), default=None)

    def label(self, seeds: list[Result]) -> str:
        if not _gain(seeds) >= LEARNING * self.best_gain:
            return "did not learn"
        return "qualifies" if _gain(seeds) >= QUALIFYING * self.best_gain else "learned less"

    def claims(self) -> list[str]:
        default = self.groups()["default", 1]
        if self.void:
            return []
        if self.label(default) != "qualifies":
            return ["The default does not qualify."]
        is_clean = (
            _forgetting(default) <= MOST_FORGETTING and mean(each.worst for each in default) <= MOST_FOR_A_SUBJECT
        )
        claims = [f"The default qualifies, {'with no forgetting' if is_clean else 'but it forgets'}."]
        rivals = {arm: seeds for arm in self.curves() if arm != "default" and (seeds := self.matched(arm, QUALIFYING))}
        beaten = [arm for arm, seeds in rivals.items() if all(map(wins, default, seeds))]
        ahead = [arm for arm, seeds in rivals.items() if all(map(wins, seeds, default))]
        claims += [f"At matched gain it beats: {'; '.join(beaten)}."] * bool(beaten)
        return claims + [f"At matched gain it loses to: {'; '.join(ahead)}."] * bool(ahead)


class Sequence(BaseModel):
    """New subjects one after another, with growth and pruning."""

    arm: str
    stages: dict[str, dict[str, float]]  # the loss on each subject, after each stage
    forgetting: float
    births: int
    deaths: int
    recovery: int | None = None  # bytes of everything mixed that undo three quarters of the forgetting
    recovery_from_nothing: int | None = None  # the same loss, for a model that never saw the old subjects
    most_recovery: int  # where both stop trying


class Findings(BaseModel):
    is_full: bool
    old: list[str]
    base_bytes: int
    arm_bytes: int
    trials: list[Trial]
    sequences: list[Sequence]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def claims(self) -> dict[str, list[str]]:
        return {trial.subject: trial.claims() for trial in self.trials if self.is_full}


def wins(one: Result, other: Result) -> bool:
    """By a margin that matters, and with a paired bootstrap's 95% interval clear of zero."""
    dice, leads = np.random.default_rng(0), [np.subtract(*pair) for pair in zip(other.rises, one.rises, strict=True)]
    means = np.mean([dice.choice(each, (RESAMPLES, len(each))).mean(1) for each in leads], axis=0)
    return other.forgetting - one.forgetting > MOST_FORGETTING and bool(np.quantile(means, 0.025) > 0)


def describe_findings(findings: Findings) -> str:
    lines = [f"The base read {sized(findings.base_bytes)} of {', '.join(findings.old)}."]
    for trial in findings.trials:
        lines += [
            "",
            f"Each arm read {sized(findings.arm_bytes)} of {trial.subject}. Best gain: {trial.best_gain:.3f}.",
        ]
        rows = [[arm, f"{rate:g}", *_cells(trial, seeds)] for (arm, rate), seeds in trial.groups().items()]
        lines += table(["arm", "rate", "gain", "forgetting", "worst", ""], rows)
        lines += [f"This test is void: {trial.void}."] * bool(trial.void)
        if findings.is_full:
            rows = [[arm, *(_at(trial, arm, share) for share in (QUALIFYING, LEARNING))] for arm in trial.curves()]
            lines += ["", *table(["forgetting at", "80% of the best gain", "50%"], rows), *trial.claims()]
    for sequence in findings.sequences:
        rows = [[stage, *(f"{loss:.3f}" for loss in losses.values())] for stage, losses in sequence.stages.items()]
        subjects = [one_line(subject, 14) for subject in next(iter(sequence.stages.values()))]
        lines += ["", *table([f"{sequence.arm}, after", *subjects], rows), _summary(sequence)]
    return "\n".join(lines + ["", "A quick probe supports no claim. --full does."] * (not findings.is_full))


def _cells(trial: Trial, seeds: list[Result]) -> list[str]:
    """Retention is no merit in an arm that did not learn."""
    label, kept = trial.label(seeds), [f"{_forgetting(seeds):+.3f}", f"{mean(each.worst for each in seeds):+.3f}"]
    return [f"{_gain(seeds):.3f}", *(["", ""] if label == "did not learn" else kept), label]


def _at(trial: Trial, arm: str, share: float) -> str:
    seeds = trial.matched(arm, share)
    return f"{_forgetting(seeds):+.3f} at rate {seeds[0].rate:g}" if seeds else "not reached"


def _summary(sequence: Sequence) -> str:
    summary = f"Forgetting: {sequence.forgetting:+.3f}, with {sequence.births} births and {sequence.deaths} deaths."
    if sequence.forgetting <= MOST_FORGETTING:
        return f"{summary} There is nothing to undo."
    own, other = (
        f"over {sized(sequence.most_recovery)}" if count is None else sized(count)
        for count in (sequence.recovery, sequence.recovery_from_nothing)
    )
    return f"{summary} Undoing 75% took {own}; a model that never saw the old subjects took {other}."


def _gain(seeds: list[Result]) -> float:
    return mean(each.gain for each in seeds)


def _dev_gain(seeds: list[Result]) -> float:
    return mean(each.dev.gain for each in seeds)


def _forgetting(seeds: list[Result]) -> float:
    return mean(each.forgetting for each in seeds)
