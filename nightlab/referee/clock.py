"""The referee's clock, and the rule for passing the budget."""

import time

import numpy as np

from nightlab.referee.outcome import Foul

WARM_UP_STEPS = 12


class Clock:
    def __init__(self, budget: float, step_tokens: int) -> None:
        self.budget, self._step_tokens = budget, step_tokens
        self.launched = time.monotonic()
        self.started: float | None = None
        self.stopped: float | None = None
        self._limit = budget
        self._steps: list[float] = []
        self._step_began, self._tokens_in_step = 0.0, 0

    @property
    def allowance(self) -> int:
        """How many tokens a run may read before the clock starts."""
        return WARM_UP_STEPS * self._step_tokens

    def start(self) -> float:
        """Returns the time at which a run that is still training counts as hung."""
        self.started = self._step_began = time.monotonic()
        return self.started + 1.1 * self.budget + 10

    def drew(self, tokens: int) -> None:
        """The referee sees batches and not updates, so a step is at least the published step's tokens."""
        self._tokens_in_step += tokens
        if self._tokens_in_step >= self._step_tokens:
            now = time.monotonic()
            self._steps.append(now - self._step_began)
            self._step_began, self._tokens_in_step = now, 0

    def stop(self) -> None:
        self.stopped = time.monotonic()
        # Weighted by time, for scripts that draw all of a step's batches at once.
        median = np.quantile(self._steps, 0.5, weights=self._steps, method="inverted_cdf") if self._steps else 0
        # The cap keeps a run from buying time with a few enormous steps.
        steps = min(3 * float(median), max(0.05 * self.budget, 2))
        self._limit = limit = 1.01 * self.budget + steps
        if self.training_seconds > limit:
            raise Foul(
                f"It trained for {self.training_seconds:.2f} s, and the budget of {self.budget:g} s allows "
                f"{limit:.2f} s at most. Stop when prepare.elapsed() reaches TIME_BUDGET."
            )

    def check_late_work(self, seconds: float) -> None:
        """Scoring may begin with one-off work, such as loading kernels, but not with more training."""
        if self.training_seconds + seconds > self._limit + 0.02 * self.budget + 2:
            raise Foul(
                f"The model's first call from evaluate_bpb computed for {seconds:.1f} s more than scoring needs, "
                "compilation aside, and that passes the budget. Finish all training and fitting before you call it, "
                "or score in smaller batches."
            )

    @property
    def training_seconds(self) -> float:
        return (self.stopped or time.monotonic()) - self.started if self.started else 0.0

    @property
    def startup_seconds(self) -> float:
        return (self.started or self.stopped or time.monotonic()) - self.launched
