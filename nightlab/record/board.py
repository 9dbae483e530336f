"""The leaderboard."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.record.ledger import Audit, Ledger, experiments
from nightlab.record.rows import Row, read_rows
from nightlab.text import one_line


def describe_audit(audit: Audit) -> str:
    low, high = audit.gain - audit.margin, audit.gain + audit.margin
    finding = "confirms a gain" if low > 0 else "shows a loss" if high < 0 else "can't tell it from no gain"
    return (
        f"audit of {audit.commit[:7]}: gain {audit.gain:+.6f} on the test split (95% interval {low:+.6f} to "
        f"{high:+.6f}, {len(audit.best)} seeds each), where the night claimed {audit.claimed:+.6f}. It {finding}."
    )


@dataclass(frozen=True)
class Board:
    title: str
    rows: Sequence[Row]
    headlines: Sequence[str] = ()

    @classmethod
    def of_night(cls, ledger: Ledger, tag: str) -> Self:
        runs = ledger.runs(tag)
        shown, last = experiments(runs), runs[-1]
        rows = [Row(r.commit[:7], r.val_bpb and round(r.val_bpb, 6), r.status, r.description) for r in shown]
        incumbent = next(row for row in reversed(rows) if row.status == "keep")
        level = (
            f"incumbent {incumbent.commit}: level {last.level:.6f} ± {last.level_sd:.6f}, "
            f"gain {last.gain:.6f} ± {last.gain_sd:.6f}, noise of one run {last.noise:.6f}"
        )
        return cls(f"night {tag}", rows, [level, *map(describe_audit, ledger.audits(tag)[-1:])])

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls(one_line(path.name), read_rows(path))

    @classmethod
    def of_lab(cls, lab: Lab, tag: str | None) -> Self:
        """The latest night unless one is named. A lab that has had no night shows its results.tsv."""
        if lab.ledger.exists():
            with Ledger(lab.ledger) as ledger:
                if tag or ledger.nights():
                    return cls.of_night(ledger, ledger.night(tag).tag)
        if tag is not None:
            raise LabError(f"There is no night {tag!r}. This lab has had none.")
        if not lab.results.exists():
            raise LabError(f"{lab.root} has no results.tsv. Run this in a lab, or name a file.")
        return cls.of_file(lab.results)

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rows if row.val_bpb), None)

    @property
    def best(self) -> Row | None:
        kept = (row for row in self.rows if row.val_bpb and row.status == "keep")
        return min(kept, key=lambda row: row.val_bpb or 0, default=None)

    def as_json(self) -> str:
        return json.dumps({"baseline": self.baseline, "best": self.best, "rows": self.rows}, default=vars)

    def as_text(self, most_rows: int | None = None) -> str:
        if not self.rows:
            return f"{self.title}: no experiments yet"
        counts = Counter(one_line(row.status, 12) or "no status" for row in self.rows)
        lines = [f"{self.title}: " + ", ".join(f"{count} {status}" for status, count in counts.items())]
        lines += self.headlines
        baseline, best = self.baseline, self.best
        if baseline and best and baseline.val_bpb and best.val_bpb:
            change = best.val_bpb / baseline.val_bpb - 1
            lines.append(
                f"best {best.val_bpb:.6f} at {one_line(best.commit, 12)}, "
                f"{change:+.2%} from the baseline's {baseline.val_bpb:.6f}"
            )
        lines += ["", f"{'run':>5}  {'val_bpb':>9}  {'status':<8}  {'commit':<8}  description"]
        ranked = sorted(enumerate(self.rows), key=lambda pair: pair[1].val_bpb or float("inf"))
        for number, row in ranked[:most_rows]:
            score = f"{row.val_bpb:.6f}" if row.val_bpb else "-"
            status, commit = one_line(row.status, 12), one_line(row.commit, 12)
            lines.append(f"{number:>5}  {score:>9}  {status:<8}  {commit:<8}  {one_line(row.description)}")
        return "\n".join(lines)
