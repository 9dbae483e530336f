"""One read: learn from the stream, check, grow, save, and go back if it diverges."""

import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np

from nightlab.corpus.progress import progress
from nightlab.errors import LabError
from nightlab.learner import control, growth
from nightlab.learner.exam import BLOCK, Score, mean_loss, papers_of, sit, standard_error
from nightlab.learner.learner import Learner
from nightlab.learner.passages import Passages, Symbols
from nightlab.learner.recipe import Recipe
from nightlab.learner.state import Change, Check, Control, Manifest, Outcome, Snapshot
from nightlab.learner.stream import Stream
from nightlab.learner.syllabus import HELD_OUT_BYTES, Syllabus, digest_of
from nightlab.text import note

CHECKED_BYTES, CHECKED_SUBJECTS = 2**11, 8  # of each subject, or two windows; with more subjects, each gets less
ALL_SCORED = 2**19  # bytes, before and after a read
LEAST_RISE = 0.03  # nats; identical runs differ by about half of this
CHECKS_KEPT, READS_KEPT = 500, 200


class Reading:
    def __init__(self, learner: Learner, syllabus: Syllabus, passes: int = 1, stored_recipe: Recipe | None = None):
        """`stored_recipe` is saved in place of the one that holds for this read."""
        self.learner, self._syllabus, self._passes = learner, syllabus, passes
        self._stored_recipe = stored_recipe or learner.state.recipe
        manifest, held_out = learner.store.manifest, _checked(syllabus)
        self._text = manifest.text if manifest else None
        self._checks, self._reads = (list(manifest.checks), list(manifest.reads)) if manifest else ([], [])
        size = max(CHECKED_BYTES, 2 * learner.state.recipe.context_end)
        self._papers = papers_of(held_out, size, CHECKED_SUBJECTS * size)
        self.stream, self.reverts = self._open_stream(), 0
        if not (self.stream.done or syllabus.fresh.keys() <= learner.state.subjects.keys()):
            control.welcome_news(learner.state)
        self._best = manifest.best if manifest else None
        # A best state from another job would lack what has been read since.
        if learner.state.control.digest != (digest := digest_of(held_out)) or not self.stream.done:
            self._best = None
        if learner.state.control.digest != digest:
            learner.state.control = Control(digest=digest)

    def run(
        self, seconds: float = math.inf, is_saved: bool = True, between: Callable[["Reading"], bool] = lambda _: True
    ) -> Outcome:
        """`between` is called after each step, and says whether to go on."""
        before = self._score("Scoring", self.learner.state.context)
        context, first, replayed = self.learner.state.context, self.stream.done, self.stream.job.replayed
        if self._best is None:
            self.save()
        began = saved = time.monotonic()
        with progress("Reading", 1000) as advance:
            shown = 0
            while True:
                while self.stream.done < self.stream.length and time.monotonic() - began < seconds and between(self):
                    self.step()
                    if time.monotonic() - saved > 60 * self.learner.state.recipe.save_minutes:
                        self.save()
                        saved = time.monotonic()
                    share = max(self.stream.done / self.stream.length, (time.monotonic() - began) / seconds)
                    advance(int(1000 * share) - shown)
                    shown = int(1000 * share)
                spent = time.monotonic() - began
                if self.save():
                    break
        after = self._score("Scoring", context)
        changes = [_change(*key, before[key], after[key]) for key in before]
        rises = {key: (after[key].loss - score.loss, int(score.is_byte.sum())) for key, score in before.items()}
        falls = [(-rise, size) for (_, is_given, _), (rise, size) in rises.items() if is_given]
        known = [rise for (_, _, is_known), rise in rises.items() if is_known]
        # A read that resumes already knows its own subjects, whose gain would hide what the others lose.
        known = [rise for (_, is_given, _), rise in rises.items() if not is_given] or known
        outcome = Outcome(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            bytes=self.stream.done - first,
            replayed=self.stream.job.replayed - replayed,
            seconds=spent,
            is_finished=self.stream.done == self.stream.length,
            is_saved=is_saved,
            reverts=self.reverts,
            gain=_mean(falls),
            forgetting=_mean(known) if known else None,
            worse=sorted(
                {each.subject for each in changes if each.after - each.before > max(LEAST_RISE, 2 * each.error)}
            ),
            unmeasured=[subject for subject in self._syllabus.untraced if subject not in self._syllabus.known],
            subjects=changes,
        )
        self._reads = [*self._reads, outcome][-READS_KEPT:]
        assert self.learner.store.manifest
        self._commit(self.learner.store.manifest.latest)
        return outcome

    def step(self) -> float:
        learner, state, earlier = self.learner, self.learner.state, self.learner.state.read
        stretch = self.stream.take(learner.appetite)
        loss = learner.learn(stretch.symbols, stretch.subject, stretch.caution)

        def is_time_for(interval: int) -> bool:
            return state.read // interval > earlier // interval

        if is_time_for(state.recipe.context_every):
            control.lengthen(state)
        if is_time_for(state.recipe.check_every) or is_time_for(state.recipe.growth_every) or not math.isfinite(loss):
            if (scores := self._check()) is None:
                return loss
            self._steer(scores)
            if is_time_for(state.recipe.growth_every):
                if state.context < state.recipe.context_end:
                    state.control.far_gain = control.far_gain(learner, self._papers, scores)
                growth.tend(learner, set().union(*(score.requested for score in scores.values())))
        return loss

    def save(self) -> bool:
        """Says whether it did: a state that has diverged is reverted instead."""
        if (scores := self._check()) is None:
            return False
        latest = self.learner.snapshot()
        latest.state.recipe, latest.loss = self._stored_recipe, mean_loss(scores)
        self._text = self._syllabus.memory_after(self.stream.positions).save(self.learner.store)
        if self._best is None or latest.loss <= (self._best.loss or math.inf):
            self._best = latest
        self._commit(latest)
        return True

    def _check(self) -> dict[str, Score] | None:
        scores, state, best = sit(self.learner, self._papers), self.learner.state, self._best
        loss = mean_loss(scores)
        if best is None or best.loss is None or loss <= max(state.recipe.revert_factor * best.loss, best.loss + 0.1):
            return scores
        self.learner = Learner.restore(best, self.learner.store, self.learner.device, state.recipe)
        self.stream, self.reverts = self._open_stream(), self.reverts + 1
        complaint = f"The held-out loss rose from {best.loss:.3f} to {loss:.3f}"
        if self.reverts > state.recipe.max_reverts:
            self._commit(best)
            raise LabError(f"{complaint}, after {self.reverts - 1} reverts. The best state is kept. Try a lower rate.")
        control.back_off(self.learner.state, state)
        note(f"{complaint}. Going back to the best state, at half the rate.")
        return None

    def _steer(self, scores: dict[str, Score]) -> None:
        state = self.learner.state
        control.steer(state, mean_loss(scores))
        given = mean_loss({subject: score for subject, score in scores.items() if subject in self._syllabus.given})
        trained = [each.loss for name, each in state.subjects.items() if name in self._syllabus.fresh and each.loss]
        state.control.gap = given - float(np.mean(trained)) if trained else None
        losses = {subject: round(score.loss, 4) for subject, score in scores.items()}
        check = Check(
            read=state.read,
            losses=losses,
            pace=state.pace,
            context=state.context,
            experts=len(state.experts),
            depth=state.depth,
        )
        self._checks = [each for each in self._checks if each.read < state.read] + [check]
        if len(self._checks) > CHECKS_KEPT:  # the closest pair loses its second, so that the rest stay evenly spread
            del self._checks[1 + int(np.diff([each.read for each in self._checks[:-1]]).argmin())]

    def _commit(self, latest: Snapshot) -> None:
        best = self._best or latest
        self.learner.store.commit(
            Manifest(latest=latest, best=best, text=self._text, checks=self._checks, reads=self._reads)
        )

    def _open_stream(self) -> Stream:
        syllabus = self._syllabus
        stream = Stream(self.learner.state, syllabus.fresh, syllabus.replay, self._passes, syllabus.digest)
        if syllabus.untraced:  # there is no replay for them, but there are the slower rates
            stream.caution = 1
        return stream

    def _score(self, action: str, context: int) -> dict[tuple[str, bool, bool], Score]:
        """By subject, whether it is given, and whether it is known. Before and after have the same context."""
        given, known = (
            papers_of(each, HELD_OUT_BYTES, ALL_SCORED) for each in (self._syllabus.given, self._syllabus.known)
        )
        papers: dict[tuple[str, bool, bool], Symbols] = {}
        for subject in sorted(given | known):
            if subject in given and subject in known and np.array_equal(given[subject], known[subject]):
                papers[subject, True, True] = given[subject]
            else:
                papers |= {(subject, True, False): given[subject]} if subject in given else {}
                papers |= {(subject, False, True): known[subject]} if subject in known else {}
        state = self.learner.state
        state.context, own = context, state.context
        with progress(action, len(papers)) as advance:
            scores = sit(self.learner, papers, advance)
        state.context = own
        return scores


def _checked(syllabus: Syllabus) -> dict[str, Passages]:
    """Of hundreds of subjects, a few that it is reading and a few that it is not."""
    others = {subject: text for subject, text in syllabus.known.items() if subject not in syllabus.given}
    return {
        subject: texts[subject]
        for texts in (syllabus.given, others)
        for subject in sorted(texts)[:: max(1, math.ceil(len(texts) / (2 * CHECKED_SUBJECTS)))]
    }


def _mean(rises: list[tuple[float, int]]) -> float:
    """Each comes with the bytes that it rests on. Subjects count alike, unless they are only a few words."""
    return float(np.average([rise for rise, _ in rises], weights=[min(size, BLOCK) for _, size in rises]))


def _change(subject: str, is_given: bool, is_known: bool, before: Score, after: Score) -> Change:
    error = standard_error(after.blocks - before.blocks)
    return Change(
        subject=subject, is_given=is_given, is_known=is_known, before=before.loss, after=after.loss, error=error
    )
