"""What becomes of a run that has ended: its status, and why."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nightlab.night.evidence import history
from nightlab.night.opening import incumbent_of
from nightlab.night.repository import Repository
from nightlab.night.screen import meaning_of
from nightlab.night.verdict import Verdict, count_lines, decide
from nightlab.record.ledger import Run
from nightlab.referee.outcome import Outcome

CRASHES_BEFORE_A_CHECK = 10
FAILED_REPEATS = 3  # in a row, at other times, before the incumbent counts as broken


@dataclass(frozen=True)
class Standing:
    """A night's runs so far, against which the next is settled."""

    runs: Sequence[Run]
    git: Repository
    line_price: float

    @property
    def keeps(self) -> int:
        """The baseline aside."""
        return sum(run.status == "keep" for run in self.runs[1:])

    @property
    def is_failing(self) -> bool:
        return len(self._failures()) >= CRASHES_BEFORE_A_CHECK

    def weigh(self, script: str, score: float, behind: int = 0) -> Verdict:
        """Against the incumbent of so many keeps ago."""
        rival = [run for run in self.runs if run.status == "keep"][-1 - behind]
        added_lines = count_lines(self.git.read(script)) - count_lines(self.git.read(rival.script))
        return decide(history(self.runs, behind), score, added_lines, self.line_price)

    def settle_baseline(self, run: Run, outcome: Outcome) -> Run:
        """Whichever of the opening runs ends first."""
        verdict = f"The baseline scores {outcome.require('The baseline').val_bpb:.6f}."
        meaning = meaning_of(self.git.read(run.script))
        return replace(run, proposer="baseline", status="keep", verdict=verdict, meaning=meaning)

    def settle_repeat(self, run: Run, outcome: Outcome) -> Run:
        failures = self._failures()
        if self.is_failing:
            outcome.require(f"After {len(failures)} crashes in a row, the incumbent too")
        if sum(each.status == "repeat" for each in failures) + 1 >= FAILED_REPEATS:
            outcome.require("The incumbent, run again,")
        verdict = outcome.why_no_score if outcome.val_bpb is None else f"It scores {outcome.val_bpb:.6f}."
        return replace(run, description="the incumbent, again", status="repeat", verdict=verdict)

    def settle_edit(self, run: Run, outcome: Outcome) -> tuple[Run, bytes | None]:
        """An edit is judged against its own parent. A winner that was overtaken comes with the script to run next."""
        if (score := outcome.val_bpb) is None:
            return replace(run, status="crash", verdict=outcome.why_no_score), None
        verdict = self.weigh(run.script, score, run.behind)
        if verdict.status != "keep" or not run.behind:
            return replace(run, status=verdict.status, verdict=verdict.explanation), None
        why = f"{verdict.explanation} But {incumbent_of(self.runs).commit[:7]} was kept meanwhile"
        if (merged := self._merged(run, score)) is None:
            why += ", which changes the same lines and does about as well or better."
            return replace(run, status="discard", verdict=why), None
        return replace(run, status="overtaken", verdict=f"{why}, so it is merged and runs again."), merged

    def _merged(self, winner: Run, score: float) -> bytes | None:
        """Where it clashes with the incumbent, the winner's lines stand only if it has beaten that too."""
        base, ours, theirs = map(self.git.read, (winner.parent, incumbent_of(self.runs).script, winner.script))
        return self.git.merge(base, ours, theirs, insist=self.weigh(winner.script, score).status == "keep")

    def _failures(self) -> list[Run]:
        """The runs that were trained since the last score."""
        unscored = itertools.takewhile(lambda run: run.val_bpb is None, reversed(self.runs))
        return [run for run in unscored if run.total_seconds and run.status != "disturbed"]
