"""One night's state, and the steps that change it: commit, referee, verdict, record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from nightlab.agents.agent import Brief, Proposal, Trial
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.opening import Opening, branch_of, check_tag, choose_opening, incumbent_of
from nightlab.night.repository import Repository
from nightlab.night.verdict import Measure, Verdict, count_lines, decide
from nightlab.record.ledger import Ledger, Run
from nightlab.record.results import write_results
from nightlab.referee.arena import Arena, open_arena
from nightlab.referee.judge import judge
from nightlab.referee.outcome import Outcome
from nightlab.settings import Settings
from nightlab.text import last_lines, note, one_line, read_text


class Night:
    def __init__(self, lab: Lab, git: Repository, ledger: Ledger, arena: Arena, opening: Opening) -> None:
        self.lab, self.git, self.ledger, self.arena = lab, git, ledger, arena
        self._record, self._start = opening.record, opening.start
        self.tag = opening.record.tag
        self.runs = ledger.runs(self.tag)
        others = [n for n in ledger.nights() if n.fingerprint == arena.fingerprint and n.tag != self.tag]
        self._earlier_runs = [run for night in reversed(others) for run in ledger.runs(night.tag)]

    @property
    def incumbent(self) -> Run:
        return incumbent_of(self.runs)

    @property
    def script(self) -> bytes:
        """The incumbent's train.py, or before the baseline, the one that the night starts from."""
        return self.git.read(self.incumbent.script if self.runs else self.git.script_in(self._start))

    @property
    def program(self) -> str:
        return read_text(self.lab.program) if self.lab.program.exists() else ""

    def brief(self) -> Brief:
        history = [*self._earlier_runs, *self.runs]
        trials = [Trial(run.description, run.status, run.verdict, run.val_bpb, run.script) for run in history]
        arena = self.arena
        conditions = f"Device {arena.device}, context {arena.context}, budget {arena.settings.budget:g} s"
        return Brief(self.program, self.script, self._level, arena.device.kind, conditions, trials, self.git.read)

    def begin(self) -> None:
        """Measures the baseline, or brings the branch and results.tsv back in line with the ledger."""
        if self.runs:
            self._publish()
            return
        note("run 0: baseline")
        outcome = judge(self.script, self.arena)
        if outcome.status != "ok":
            raise LabError(f"The baseline failed ({outcome.status}): {outcome.reason}\n{last_lines(outcome.log, 30)}")
        self.git.pin(self.tag, self._start)
        verdict = Verdict("keep", f"The baseline scores {outcome.val_bpb:.6f}.")
        self._add("baseline", self._start, "baseline", verdict, outcome)

    def experiment(self, proposal: Proposal, proposer: str, refusal: Verdict | None = None) -> Run:
        """A refused proposal is committed and recorded like any other, but not trained."""
        description = one_line(proposal.description)
        note(f"run {len(self.runs)}: {description}")
        blob = self.git.store(proposal.script)
        commit = self.git.commit(self.incumbent.commit, blob, description)
        self.git.pin(self.tag, commit)
        if refusal:
            return self._add(proposer, commit, description, refusal, None)
        script = self.git.read(blob)
        outcome = judge(script, self.arena)
        if outcome.val_bpb is None:
            verdict = Verdict("crash", f"No score ({outcome.status}): {outcome.reason}")
        else:
            incumbent = Measure(self._level, count_lines(self.script))
            verdict = decide(incumbent, Measure(outcome.val_bpb, count_lines(script)))
        return self._add(proposer, commit, description, verdict, outcome)

    @property
    def _level(self) -> float:
        """The lowest kept score: a chain of ties must not carry the bar upwards."""
        return min(run.val_bpb for run in self.runs if run.status == "keep" and run.val_bpb is not None)

    def _add(self, proposer: str, commit: str, description: str, verdict: Verdict, outcome: Outcome | None) -> Run:
        run = Run(
            tag=self.tag,
            proposer=proposer,
            commit=commit,
            script=self.git.script_in(commit),
            description=description,
            status=verdict.status,
            verdict=one_line(verdict.explanation, 600),
            val_bpb=outcome.val_bpb if outcome else None,
            memory_gb=outcome.peak_memory_mb / 1024 if outcome and outcome.status == "ok" else 0.0,
            finished=time.time(),
        )
        self.runs.append(self.ledger.add(self._record, run, asdict(outcome) if outcome else {}))
        self._publish()
        note(f"  {run.status} {commit[:7]}  {run.verdict}")
        return self.runs[-1]

    def _publish(self) -> None:
        branch, best = branch_of(self.tag), self.incumbent.commit
        if obstacle := self.git.advance(branch, best):
            note(f"The branch {branch} stays where it is, as {obstacle}. The best commit is {best[:7]}.")
        write_results(self.lab.results, self.runs, self.lab.state / "archive")


@contextmanager
def open_night(
    lab: Lab, settings: Settings, tag: str | None, origin: str | None = None, *, is_try: bool = False
) -> Iterator[Night]:
    check_tag(tag)
    with lab.held(), Ledger(lab.ledger) as ledger:
        git = Repository(lab.root)
        git.commit_named(origin or "HEAD")  # before the data, which can take minutes to prepare
        arena = open_arena(settings)
        opening = choose_opening(git, ledger, arena, tag, origin, None if is_try else lab.script.read_bytes())
        note(f"night {opening.record.tag} {opening.why}")
        yield Night(lab, git, ledger, arena, opening)
