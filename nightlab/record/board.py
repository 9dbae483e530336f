"""The leaderboard."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Self

from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.record.ledger import Audit, Ledger, Run, experiments
from nightlab.record.rows import Row, read_rows
from nightlab.text import one_line


def finding_of(audit: Audit) -> str:
    if abs(audit.gain) <= audit.margin:
        return "can't tell it from no gain"
    return "confirms a gain" if audit.gain > 0 else "shows a loss"


def describe_audit(audit: Audit) -> str:
    low, high = audit.gain - audit.margin, audit.gain + audit.margin
    return (
        f"audit of {audit.commit[:7]}: gain {audit.gain:+.6f} on the test split (95% interval {low:+.6f} to "
        f"{high:+.6f}, {len(audit.best)} seeds each), where the night claimed {audit.claimed:+.6f}. "
        f"It {finding_of(audit)}."
    )


def source_of(lab: Lab, file: Path | None, tag: str | None) -> Path | str:
    """A file, or the tag of a night: the latest unless one is named. A lab that has had none has its results.tsv."""
    if file and tag:
        raise LabError("Give either a file or --tag.")
    if file:
        return file
    if lab.ledger.exists():
        with Ledger(lab.ledger) as ledger:
            if tag or ledger.nights():
                return ledger.night(tag).tag
    if tag is not None:
        raise LabError(f"There is no night {tag!r}. This lab has had none.")
    if not lab.results.exists():
        raise LabError(f"{lab.root} has no results.tsv. Run this in a lab, or name a file.")
    return lab.results


@dataclass(frozen=True)
class Board:
    title: str
    rows: Sequence[Row]  # a row's index is its run's number
    noise: float | None = None
    runs: Sequence[Run] = ()  # all of a night's, repeats too; none for a file
    audit: Audit | None = None

    def __post_init__(self) -> None:
        if self.noise is not None and not 0 <= self.noise < math.inf:
            raise LabError(f"--noise is {self.noise}. Give bits per byte, 0 or more, as in --noise 0.001.")

    @classmethod
    def of_night(cls, ledger: Ledger, tag: str, noise: float | None = None) -> Self:
        runs, audits = ledger.runs(tag), ledger.audits(tag)
        rows = [
            Row(r.commit[:7], r.val_bpb and round(r.val_bpb, 6), r.status, r.description) for r in experiments(runs)
        ]
        if noise is None and sum(run.val_bpb is not None for run in runs) > 1:
            noise = runs[-1].noise
        return cls(f"night {tag}", rows, noise, runs, audits[-1] if audits else None)

    @classmethod
    def of_lab(cls, lab: Lab, tag: str, noise: float | None = None) -> Self:
        with Ledger(lab.ledger) as ledger:
            return cls.of_night(ledger, tag, noise)

    @classmethod
    def of_file(cls, path: Path, noise: float | None = None) -> Self:
        return cls(one_line(path.name), read_rows(path), noise)

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.val_bpb), None)

    @cached_property
    def keeps(self) -> list[int]:
        """The numbers of the kept runs that have a score, in the order of keeping: a repair has an older number."""
        numbers = [number for number, row in enumerate(self.rows) if row.val_bpb and row.status == "keep"]
        ids = [run.id or 0 for run in experiments(self.runs)]
        return sorted(numbers, key=ids.__getitem__) if ids else numbers

    @property
    def best(self) -> Row | None:
        return min((self.rows[number] for number in self.keeps), key=lambda row: row.val_bpb or 0, default=None)

    @cached_property
    def changes(self) -> list[float | None]:
        """Each score, less the incumbent's before it: its level in a night, the last kept score in a file."""
        if self.runs:
            return [run.change for run in experiments(self.runs)]
        changes: list[float | None] = []
        incumbent = None
        for row in self.rows:
            changes.append(round(row.val_bpb - incumbent, 9) if row.val_bpb and incumbent else None)
            if row.val_bpb and (incumbent is None or row.status in ("keep", "baseline")):
                incumbent = row.val_bpb
        return changes

    @cached_property
    def kept_changes(self) -> dict[int, float]:
        """By number. The baseline is not a change."""
        return {number: change for number in self.keeps if (change := self.changes[number]) is not None}

    @cached_property
    def within_noise(self) -> set[int]:
        if self.noise is None:
            return set()
        return {number for number, change in self.kept_changes.items() if abs(change) <= self.noise}

    def as_json(self) -> str:
        shown: dict[str, object] = {}
        if self.runs:
            belief = {name: getattr(self.runs[-1], name) for name in ("level", "level_sd", "gain", "gain_sd")}
            shown["incumbent"] = {"commit": self.rows[self.keeps[-1]].commit, **belief}
        if self.noise is not None:
            shown |= {"noise": self.noise, "within_noise": sorted(self.within_noise)}
        return json.dumps(shown | {"baseline": self.baseline, "best": self.best, "rows": self.rows}, default=vars)

    def as_text(self, most_rows: int | None = None) -> str:
        if not self.rows:
            return f"{self.title}: no experiments yet"
        lines = [*self._headlines(), "", f"{'run':>5}  {'val_bpb':>9}  {'status':<8}  {'commit':<8}  description"]
        scores = [row.val_bpb or math.inf for row in self.rows]
        label = cache(lambda status: one_line(status, 14))
        for number in sorted(range(len(scores)), key=scores.__getitem__)[:most_rows]:
            row = self.rows[number]
            score = f"{row.val_bpb:.6f}" if row.val_bpb else "-"
            status = "keep ~" if number in self.within_noise else label(row.status)
            lines.append(
                f"{number:>5}  {score:>9}  {status:<8}  {one_line(row.commit, 12):<8}  {one_line(row.description)}"
            )
        return "\n".join(lines)

    def _headlines(self) -> list[str]:
        counts = Counter(row.status for row in self.rows)
        tally = ", ".join(f"{count} {one_line(status, 14) or 'no status'}" for status, count in counts.items())
        lines = [f"{self.title}: {tally}"]
        if self.runs:
            last = self.runs[-1]
            lines.append(
                f"incumbent {self.rows[self.keeps[-1]].commit}: level {last.level:.6f} ± {last.level_sd:.6f}, "
                f"gain {last.gain:.6f} ± {last.gain_sd:.6f}, noise of one run {last.noise:.6f}"
            )
        if self.audit:
            lines.append(describe_audit(self.audit))
        baseline, best = self.baseline, self.best
        if baseline and best and baseline.val_bpb and best.val_bpb:
            lines.append(
                f"best {best.val_bpb:.6f} at {one_line(best.commit, 12)}, "
                f"{best.val_bpb / baseline.val_bpb - 1:+.2%} from the baseline's {baseline.val_bpb:.6f}"
            )
        if self.noise is not None and self.kept_changes:
            share = f"{len(self.within_noise)} of {len(self.kept_changes)}"
            lines.append(f"kept changes within the noise of {self.noise:.6f}, marked ~: {share}")
        return lines
