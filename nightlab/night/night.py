"""One night's state, and the steps that change it: commit, referee, verdict, record."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from nightlab.corpus.store import repetition_note
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.belief import Observation, believe, wants_repeat
from nightlab.night.measuring import Measurer, for_the_record
from nightlab.night.models import model_folder, remove_surpassed
from nightlab.night.morning import Reporter
from nightlab.night.opening import Opening, branch_of, check_tag, choose_opening, incumbent_of
from nightlab.night.repository import Repository
from nightlab.night.screen import meaning_of, screen
from nightlab.night.verdict import Verdict, count_lines, decide
from nightlab.record.ledger import Edit, Ledger, Run, experiments
from nightlab.record.results import write_results
from nightlab.referee.arena import Arena, open_arena
from nightlab.referee.checkpoint import save_checkpoint
from nightlab.referee.judge import Keeper
from nightlab.referee.outcome import Outcome
from nightlab.settings import Settings
from nightlab.text import note, one_line

CRASHES_BEFORE_A_CHECK = 10
FAILED_REPEATS = 3  # in a row, at other times, before the incumbent counts as broken


class Night:
    def __init__(self, lab: Lab, git: Repository, ledger: Ledger, arena: Arena, opening: Opening) -> None:
        self.lab, self.git, self.ledger, self.arena = lab, git, ledger, arena
        self._record, self._start = opening.record, opening.start
        self.tag = opening.record.tag
        self.runs = ledger.runs(self.tag)
        others = [n for n in ledger.nights() if n.fingerprint == arena.fingerprint and n.tag != self.tag]
        self.earlier_runs = [run for night in reversed(others) for run in ledger.runs(night.tag)]
        self.measurer = Measurer(arena, first_run=len(self.runs))
        self._program = lab.read_program()
        self.reporter = Reporter(lab, git, ledger, self.tag)

    @property
    def incumbent(self) -> Run:
        return incumbent_of(self.runs)

    @property
    def script(self) -> bytes:
        """The incumbent's train.py, or before the baseline, the one that the night starts from."""
        return self.git.read(self.incumbent.script if self.runs else self.git.script_in(self._start))

    @property
    def program(self) -> str:
        """As it stands now, unless an editor is half-way through saving it."""
        with suppress(LabError):
            self._program = self.lab.read_program() or self._program
        return self._program

    @property
    def needs_repeat(self) -> bool:
        return len(self._failures()) >= CRASHES_BEFORE_A_CHECK or wants_repeat(_observations(self.runs))

    def begin(self) -> None:
        """Measures the baseline, or brings the branch and results.tsv back in line with the ledger."""
        if self.runs:
            self.publish()
            return
        note("run 0: baseline")
        keeper = Keeper(lambda _: True, partial(self._save_model, self.script, self._start))
        outcome = self.measurer.measure(self.script, "baseline", keeper=keeper).require("The baseline")
        if warning := repetition_note(self.arena.corpus, outcome.tokens):
            note(warning)
        self.git.pin(self.tag, self._start)
        run = self._draft("baseline", self._start, self.git.script_in(self._start), "baseline")
        verdict = f"The baseline scores {outcome.val_bpb:.6f}."
        self._add(replace(run, status="keep", verdict=verdict, meaning=meaning_of(self.script)), outcome)

    def repeat(self) -> None:
        """Runs the incumbent on a fresh seed: to learn the noise, or to see whether anything can still run."""
        failures, best = self._failures(), self.incumbent
        note(f"repeat: {best.commit[:7]} on a fresh seed")
        run = self._draft("nightlab", best.commit, best.script, "the incumbent, again")
        outcome = self.measurer.measure(self.script, run.description, partial(self._set_aside, run))
        if len(failures) >= CRASHES_BEFORE_A_CHECK:
            outcome.require(f"After {len(failures)} crashes in a row, the incumbent too")
        if sum(each.status == "repeat" for each in failures) + 1 >= FAILED_REPEATS:
            outcome.require("The incumbent, run again,")
        verdict = outcome.why_no_score if outcome.val_bpb is None else f"It scores {outcome.val_bpb:.6f}."
        self._add(replace(run, status="repeat", verdict=verdict), outcome)

    def experiment(self, edit: Edit, *, is_try: bool = False) -> Run:
        """An edit that is not worth training is committed and recorded like any other."""
        if not is_try:
            self.ledger.begin(self.tag, edit)
        best, description = self.incumbent, one_line(edit.description)
        note(f"run {len(experiments(self.runs)) - bool(edit.repairs)}: {description} ({edit.proposer})")
        blob = self.git.store(edit.script)
        commit = self.git.commit(best.commit, blob, description)
        self.git.pin(self.tag, commit)
        script = self.git.read(blob)
        run = self._draft(edit.proposer, commit, blob, description)
        run = replace(run, parent=best.script, meaning=meaning_of(script), memo=edit.memo, repairs=edit.repairs)

        # What crashed on another night may run now, and a person may try anything again.
        tried = [*(each for each in self.earlier_runs if each.status == "discard"), *self.runs]
        outcome, verdict = None, None if is_try else screen(script, run.meaning, best, tried)
        if verdict is None:
            added_lines, price = count_lines(script) - count_lines(self.script), self.arena.settings.line_price
            weigh = partial(decide, _observations(self.runs), added_lines=added_lines, line_price=price)
            keeper = Keeper(lambda score: weigh(score).status == "keep", partial(self._save_model, script, commit))
            outcome = self.measurer.measure(script, description, partial(self._set_aside, run), keeper)
            verdict = Verdict("crash", outcome.why_no_score) if outcome.val_bpb is None else weigh(outcome.val_bpb)
        return self._add(replace(run, status=verdict.status, verdict=verdict.explanation), outcome, not is_try)

    def publish(self) -> None:
        write_results(self.lab.results, self.runs, self.lab.state / "archive")
        branch, best = branch_of(self.tag), self.incumbent.commit
        if obstacle := self.git.advance(branch, best):
            note(f"The branch {branch} stays where it is, as {obstacle}. The best commit is {best[:7]}.")
        self.reporter.update()

    def _save_model(self, script: bytes, commit: str, weights: Path) -> None:
        folder = model_folder(self.lab, self._record, commit)
        save_checkpoint(folder, script, commit, self.arena, partial(shutil.move, weights))

    def _failures(self) -> list[Run]:
        """The runs that were trained since the last score."""
        last = max(index for index, run in enumerate(self.runs) if run.val_bpb is not None)
        return [run for run in self.runs[last + 1 :] if run.total_seconds and run.status != "disturbed"]

    def _draft(self, proposer: str, commit: str, script: str, description: str) -> Run:
        return Run(
            tag=self.tag,
            proposer=proposer,
            commit=commit,
            script=script,
            description=description,
            status="crash",
            verdict="",
        )

    def _set_aside(self, run: Run, outcome: Outcome, why: str) -> None:
        self._add(replace(run, status="disturbed", verdict=why), replace(outcome, val_bpb=None))

    def _add(self, run: Run, outcome: Outcome | None, settles: bool = False) -> Run:
        if outcome:
            run = replace(run, training_seconds=outcome.training_seconds, total_seconds=outcome.total_seconds)
        if outcome and outcome.val_bpb is not None:
            change = outcome.val_bpb - self.runs[-1].level if self.runs else None
            run = replace(run, val_bpb=outcome.val_bpb, change=change, memory_gb=outcome.peak_memory_mb / 1024)
        belief = believe(_observations([*self.runs, run]))
        estimates = {name: getattr(belief, name) for name in ("level", "level_sd", "noise", "gain", "gain_sd")}
        run = replace(run, **estimates, verdict=one_line(run.verdict, 600), finished=time.time())
        told = asdict(for_the_record(outcome)) if outcome else {}
        self.runs.append(self.ledger.add(self._record, run, told, settles))
        self.publish()
        if run.status == "keep":
            with suppress(LabError):  # a damaged model is for `sample` to report
                remove_surpassed(self.lab, self.ledger, self._record)
        note(f"  {run.status} {run.commit[:7]}  {run.verdict}")
        return self.runs[-1]


def _observations(runs: list[Run]) -> list[Observation]:
    """To the filter, the baseline is the incumbent's first repeat."""
    return [
        Observation(run.val_bpb, run.status if run.parent and run.status in ("keep", "discard") else "repeat")
        for run in runs
        if run.val_bpb is not None
    ]


@contextmanager
def open_night(
    lab: Lab, settings: Settings, tag: str | None, origin: str | None = None, *, is_try: bool = False
) -> Iterator[Night]:
    check_tag(tag)
    with lab.held(), Ledger(lab.ledger) as ledger:
        git = Repository(lab.root)
        git.commit_named(origin or "HEAD")  # before the data, which can take minutes to prepare
        arena = open_arena(settings)
        note(arena.describe_sandbox())
        opening = choose_opening(git, ledger, arena, tag, origin, None if is_try else lab.script.read_bytes())
        note(f"night {opening.record.tag} {opening.why}")
        yield Night(lab, git, ledger, arena, opening)
