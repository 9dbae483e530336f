"""One night's state, and the steps that change it: commit, referee, verdict, record."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from nightlab.corpus.store import repetition_note
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.belief import wants_repeat
from nightlab.night.evidence import history, with_belief, with_outcome
from nightlab.night.hiring import is_on_ray, open_crew
from nightlab.night.models import hold_weights, remove_surpassed, save_model
from nightlab.night.morning import Reporter
from nightlab.night.opening import Opening, branch_of, check_tag, choose_opening, incumbent_of, usual_device
from nightlab.night.repository import Repository
from nightlab.night.screen import meaning_of, screen
from nightlab.night.settling import Standing
from nightlab.record.ledger import Edit, Ledger, Run, experiments
from nightlab.record.live import Broadcast
from nightlab.record.results import write_results
from nightlab.referee.arena import Arena
from nightlab.referee.judge import Keeper
from nightlab.settings import Settings
from nightlab.text import note, one_line
from nightlab.workers.crew import Crew, Result
from nightlab.workers.worker import Job

TRYING = "none: this is a try"


@dataclass(frozen=True)
class Started:
    run: Run  # with no verdict yet
    edit: Edit | None  # None for a repeat
    keeps: int  # that the night had made by then
    weights: Path  # where they wait for the verdict


class Night:
    def __init__(self, lab: Lab, git: Repository, ledger: Ledger, arena: Arena, crew: Crew, opening: Opening) -> None:
        self.lab, self.git, self.ledger, self.arena, self.crew = lab, git, ledger, arena, crew
        self._record, self._start = opening.record, opening.start
        self.tag = opening.record.tag
        self.runs = ledger.runs(self.tag)
        others = [n for n in ledger.nights() if n.fingerprint == arena.fingerprint and n.tag != self.tag]
        self.earlier_runs = [run for night in reversed(others) for run in ledger.runs(night.tag)]
        self.running: dict[Job, Started] = {}
        self.waiting = deque(ledger.under_way(self.tag))  # to run again: interrupted, or overtaken by a keep
        self.reporter, self.broadcast = Reporter(lab, git, ledger, self.tag), Broadcast(lab, self.tag, crew.training)
        counts = (ledger.outcome(run).get("handed_out") for run in reversed(self.runs))
        self._handed_out: int = next(filter(None, counts), 0)  # so that no seed comes twice

    @property
    def incumbent(self) -> Run:
        return incumbent_of(self.runs)

    @property
    def script(self) -> bytes:
        """The incumbent's train.py, or before the baseline, the one that the night starts from."""
        return self.git.read(self.incumbent.script if self.runs else self.git.script_in(self._start))

    @property
    def under_way(self) -> list[Edit]:
        return [*self.waiting, *(each.edit for each in self.running.values() if each.edit)]

    @property
    def seconds_for_a_run(self) -> float:
        scored = (run.total_seconds for run in reversed(self.runs) if run.val_bpb is not None)
        return max([self.arena.settings.budget, *itertools.islice(scored, 10)])

    @property
    def needs_repeat(self) -> bool:
        repeats = sum(each.edit is None for each in self.running.values())
        is_failing = not repeats and self._standing.is_failing
        return is_failing or wants_repeat(history(self.runs), repeats)

    def start_repeat(self) -> None:
        """The incumbent on a fresh seed: to learn the noise, or to see whether anything can still run."""
        commit = self.incumbent.commit if self.runs else self._start
        is_first = not (self.runs or self.running)
        note("run 0: baseline" if is_first else f"repeat: {commit[:7]} on a fresh seed")
        description = "the incumbent, again" if self.runs else "baseline"
        script = self.git.script_in(commit)
        self._hand_out(Run(tag=self.tag, proposer="nightlab", commit=commit, script=script, description=description))

    def start(self, edit: Edit, *, is_try: bool = False) -> Run | None:
        """An edit that is not worth training is committed and recorded at once, and its run is returned."""
        if not is_try:
            edit = self.ledger.begin(self.tag, edit)
        best, description = self.incumbent, one_line(edit.description)
        name = "starting" if is_on_ray(self.arena.settings) else f"run {self._number_of(edit.repairs)}"
        note(f"{name}: {description} ({edit.proposer})")
        blob = self.git.store(edit.script)
        commit = self.git.commit(best.commit, blob, description)
        self.git.pin(self.tag, commit)
        script = self.git.read(blob)
        run = Run(tag=self.tag, proposer=edit.proposer, commit=commit, script=blob, description=description)
        run = replace(run, parent=best.script, meaning=meaning_of(script), memo=edit.memo, repairs=edit.repairs)

        # What crashed on another night may run now, and a person may try anything again.
        tried = [*(each for each in self.earlier_runs if each.status == "discard"), *self.runs]
        running = [each.run for each in self.running.values()]
        if verdict := None if is_try else screen(script, run.meaning, best, tried, running):
            return self._add(replace(run, status=verdict.status, verdict=verdict.explanation), None, edit)
        self._hand_out(run, edit)
        return None

    def collect(self, agent_doing: str, seconds: float = 1) -> Run | None:
        """Waits up to a second for a run to end, and records it. Returns it, if that settles its fate."""
        self.broadcast.update(agent_doing)
        if (result := self.crew.wait(min(1, seconds))) is None:
            return None
        started = self.running[result.job]
        run = replace(started.run, behind=self._standing.keeps - started.keeps)
        if result.disturbance:
            self._set_aside(run, result)
            return None
        del self.running[result.job]
        try:
            return self._settle(run, started, result)
        finally:
            started.weights.unlink(missing_ok=True)

    def finish(self) -> Run:
        """Sees the only run through."""
        while self.running:
            self.collect(TRYING)
        return self.runs[-1]

    def publish(self) -> None:
        """Brings results.tsv, the branch and the report in line with the ledger."""
        if not self.runs:
            return
        write_results(self.lab.results, self.runs, self.lab.state / "archive")
        branch, best = branch_of(self.tag), self.incumbent.commit
        if obstacle := self.git.advance(branch, best):
            note(f"The branch {branch} stays where it is, as {obstacle}. The best commit is {best[:7]}.")
        self.reporter.update()

    @property
    def _standing(self) -> Standing:
        return Standing(tuple(self.runs), self.git, self.arena.settings.line_price)

    def _hand_out(self, run: Run, edit: Edit | None = None) -> None:
        number, seed = self._handed_out, self.arena.settings.seed
        self._handed_out += 1
        started = Started(run, edit, self._standing.keeps, self.lab.incoming / str(number))
        keeper = Keeper(partial(self._may_be_kept, started), partial(hold_weights, started.weights))
        seed = None if seed is None else (seed + number) % 2**32
        job = Job(self.git.read(run.script), run.description, seed, "val", keeper, self.script if self.runs else None)
        self.running[job] = started
        self.crew.start(job)

    def _may_be_kept(self, started: Started, score: float) -> bool:
        """Asked from a worker's thread. Runs that end before this one is recorded can still tip its verdict."""
        standing = self._standing
        if started.edit is None:
            return not standing.runs
        if started.keeps != standing.keeps:
            return False
        is_close = len(self.running) > 1 and score < standing.runs[-1].level
        return is_close or standing.weigh(started.run.script, score).status == "keep"

    def _settle(self, run: Run, started: Started, result: Result) -> Run | None:
        if started.edit:
            run, merged = self._standing.settle_edit(run, result.outcome)
            if merged is not None:
                self.waiting.append(self.ledger.begin(self.tag, replace(started.edit, script=merged, base=self.script)))
                self._add(run, result)
                return None
        elif self.runs:
            run = self._standing.settle_repeat(run, result.outcome)
        else:
            run = self._standing.settle_baseline(run, result.outcome)
            self.git.pin(self.tag, run.commit)
            if warning := repetition_note(self.arena.corpus, result.outcome.tokens):
                note(warning)
        if run.status == "keep":
            save_model(started.weights, self.arena, self._record, run.commit, self.git.read(run.script))
        return self._add(run, result, started.edit)

    def _set_aside(self, run: Run, result: Result) -> None:
        if not self.runs:
            note(result.disturbance)
            return
        unscored = replace(result, outcome=replace(result.outcome, val_bpb=None))
        self._add(replace(run, status="disturbed", verdict=result.disturbance), unscored)

    def _number_of(self, crashed: int | None) -> int:
        """A repair has its crash's number."""
        numbered = [run.id for run in experiments(self.runs)]
        return numbered.index(crashed) if crashed in numbered else len(numbered)

    def _add(self, run: Run, result: Result | None, settles: Edit | None = None) -> Run:
        run = with_belief(with_outcome(run, result.outcome, self.runs) if result else run, self.runs)
        run = replace(run, verdict=one_line(run.verdict, 600), finished=time.time())
        told = asdict(result.outcome) | {"worker": result.worker, "handed_out": self._handed_out} if result else {}
        heading = self._heading(run, result.worker) if result and result.worker else ""
        run = self.ledger.add(self._record, replace(run, workers=max(1, self.crew.size)), told, settles)
        self.runs.append(run)
        self.publish()
        if run.status == "keep":
            with suppress(LabError):  # a damaged model is for `sample` to report
                remove_surpassed(self.lab, self.ledger, self._record)
        note(f"{heading}  {run.status} {run.commit[:7]}  {run.verdict}")
        return run

    def _heading(self, run: Run, worker: str) -> str:
        """With many workers, a run has its number only once it ends."""
        name = f"run {self._number_of(run.repairs)}" if experiments([run]) else "ended"
        return f"{name}: {run.description} (on {worker})\n"


@contextmanager
def open_night(
    lab: Lab, settings: Settings, tag: str | None, origin: str | None = None, *, is_try: bool = False
) -> Iterator[Night]:
    check_tag(tag)
    with lab.held(), Ledger(lab.ledger) as ledger:
        git = Repository(lab.root)
        git.commit_named(origin or "HEAD")  # before the data, which can take minutes to prepare
        with open_crew(settings, lab, usual_device(ledger, tag)) as (arena, crew):
            note(arena.describe_sandbox())
            opening = choose_opening(git, ledger, arena, tag, origin, None if is_try else lab.script.read_bytes())
            note(f"night {opening.record.tag} {opening.why}")
            yield Night(lab, git, ledger, arena, crew, opening)
