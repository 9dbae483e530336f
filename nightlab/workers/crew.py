"""Jobs in, results out. Each job is run until a worker has seen it through in peace, and is reported once."""

import queue
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nightlab.record.live import Training
from nightlab.referee.outcome import Outcome
from nightlab.text import note, one_line
from nightlab.workers.worker import Job, Lost, Worker

RERUNS = 2
TOLERATED_SHARE, TOLERATED_SECONDS = 0.05, 0.5  # of training, lost beyond what is usual on that worker
SUSPICIOUS_FAILURES = 3  # in a row on one worker, before it is checked
MOST_LOSSES = 3  # of workers under one script, before the script is blamed


@dataclass(frozen=True)
class Result:
    job: Job
    outcome: Outcome
    worker: str
    disturbance: str = ""  # why the outcome is set aside. The job is then running again


class Crew:
    """`serve`, `wake` and `fail` are for any thread, and the rest for the one that hands out the jobs."""

    def __init__(self) -> None:
        self.private: set[Path] = set()  # what agents must not read, beyond the arena's: workers' caches, Ray's token
        self._workers: list[Worker] = []
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Result | Exception | None] = queue.SimpleQueue()
        self._owed: set[Job] = set()
        self._losses: Counter[Job] = Counter()
        self._retiring = threading.Lock()

    @property
    def size(self) -> int:
        return len(self._workers)

    @property
    def idle(self) -> int:
        return max(0, self.size - len(self._owed))

    def training(self) -> dict[str, Training | None]:
        return {worker.name: worker.training() for worker in list(self._workers)}

    def start(self, job: Job) -> None:
        self._owed.add(job)
        self._jobs.put(job)

    def wait(self, seconds: float) -> Result | None:
        """None if the time passes first, or after a `wake`."""
        try:
            news = self._news.get(timeout=max(0, seconds))
        except queue.Empty:
            return None
        if isinstance(news, Exception):
            raise news
        if news is None or news.job not in self._owed:
            return None
        if not news.disturbance:
            self._owed.remove(news.job)
            self._losses.pop(news.job, None)
        return news

    def wait_for_workers(self, seconds: float, count: int = 1) -> None:
        """Before any job is started."""
        deadline = time.monotonic() + seconds
        while self.size < count and time.monotonic() < deadline:
            self.wait(0.1)

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Ends whatever is still running at the end of the block."""
        try:
            yield
        finally:
            while self._owed:
                self._owed.pop().cancelled.set()

    def dismiss(self) -> None:
        self._jobs.put(None)

    def wake(self) -> None:
        self._news.put(None)

    def fail(self, error: Exception) -> None:
        self._news.put(error)

    def serve(self, worker: Worker) -> bool:
        """Gives the worker jobs until it is lost or broken, or the crew is dismissed. Says whether it is broken."""
        shares_lost = deque([0.0, 0.0], maxlen=5)  # a machine that is always busy soon becomes the usual
        failures = 0  # in a row
        self._workers.append(worker)
        self.wake()
        try:
            while job := self._jobs.get():
                if (outcome := self._measure(job, worker, shares_lost)) is None:
                    continue
                failures = 0 if outcome.status == "ok" else failures + 1
                if failures and failures % SUSPICIOUS_FAILURES == 0 and self._retires(worker, job):
                    self._jobs.put(job)
                    return True
                self._news.put(Result(job, outcome, worker.name))
            self.dismiss()  # the next worker
        except Lost as loss:
            assert job
            self._hand_on(job, worker, loss)
        except Exception as error:
            self.fail(error)
        finally:
            with suppress(ValueError):
                self._workers.remove(worker)
        return False

    def _measure(self, job: Job, worker: Worker, shares_lost: deque[float]) -> Outcome | None:
        for rerun in range(RERUNS + 1):
            if job.cancelled.is_set():
                break
            usual, outcome = statistics.median_high(shares_lost), worker.judge(job)
            if outcome.training_seconds:
                shares_lost.append(min(1, outcome.lost_seconds / outcome.training_seconds))
            tolerated = max(TOLERATED_SECONDS, (usual + TOLERATED_SHARE) * outcome.training_seconds)
            if outcome.lost_seconds <= tolerated or rerun == RERUNS:
                return outcome
            why = f"A pause or another program took {outcome.lost_seconds:.1f} s from it, so it runs again."
            self._news.put(Result(job, outcome, worker.name, why))
        return None

    def _retires(self, worker: Worker, job: Job) -> bool:
        """A faulty device fails at once, so it is always free and would take every job. The last worker stays."""
        if self.size == 1 or job.proven is None:
            return False
        outcome = worker.judge(Job(job.proven, "a check of this worker", None, cancelled=job.cancelled))
        with self._retiring:
            if outcome.status == "ok" or self.size == 1 or job.cancelled.is_set():
                return False
            self._workers.remove(worker)
        note(f"Worker {worker.name} gets no more runs, as a script that has scored fails there: {outcome.why_no_score}")
        return True

    def _hand_on(self, job: Job, worker: Worker, loss: Lost) -> None:
        if job.cancelled.is_set():
            return
        self._losses[job] += loss.in_a_run
        if self._losses[job] < MOST_LOSSES:
            note(f"Worker {worker.name} is lost, so '{one_line(job.description, 80)}' runs again. {loss}")
            self._jobs.put(job)
        else:
            outcome = Outcome("crash", reason=f"{MOST_LOSSES} workers were lost while they ran it. {loss}")
            self._news.put(Result(job, outcome, worker.name))
