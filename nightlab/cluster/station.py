"""The far end of a worker: a Ray actor that holds one device, and referees each run beside it."""

import functools
import os
import queue
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from nightlab.cluster.shipping import PIECE_BYTES, Shipment
from nightlab.corpus.store import HeldOut
from nightlab.device import Device, claim_cores, find_device
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.referee.arena import make_arena
from nightlab.referee.judge import Keeper
from nightlab.referee.outcome import Outcome
from nightlab.settings import Settings
from nightlab.workers.worker import Job, LocalWorker


class Station:
    """A task runs in a thread, and asks the driver for what it needs. So all calls come from the driver."""

    def __init__(self) -> None:
        self._said: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_asking, self._cancelled = False, threading.Event()
        self._worker: LocalWorker | None = None
        self._cache = Path(os.environ.get("NIGHTLAB_CACHE") or Settings.model_validate({}).cache).expanduser().resolve()

    def begin(self, task: Literal["claim", "prepare", "judge"], *arguments: Any) -> None:
        def work() -> None:
            try:
                self._said.put(("done", getattr(self, f"_{task}")(*arguments)))
            except Exception as error:
                self._said.put(("failed", str(error) if isinstance(error, LabError | OSError) else repr(error)))

        self._cancelled = threading.Event()
        threading.Thread(target=work, daemon=True).start()

    def listen(self, answer: Any) -> tuple[Any, ...]:
        """Takes the answer to the last question. Gives the next one, the result, or after a second the progress."""
        if self._is_asking:
            self._answers.put(answer)
        try:
            said = self._said.get(timeout=1)
        except queue.Empty:
            said = "progress", self._worker and self._worker.training()
        self._is_asking = said[0] not in ("done", "failed", "progress")
        return said

    def cancel(self) -> None:
        self._cancelled.set()

    def _ask(self, *question: object) -> Any:
        self._said.put(question)
        return self._answers.get()

    def _claim(self, kind: str, cores: int) -> tuple[Device, Path]:
        if kind == "cpu":  # Ray hands out GPUs, but only counts cores
            self._claimed = claim_cores(cores)
        self._device = find_device(kind)
        return self._device, self._cache

    def _prepare(self, told: dict[str, Any], shipment: Shipment, lab: Lab, private: tuple[Path, ...]) -> None:
        """The lab and the private paths are the driver's, which may be on this machine."""
        settings = Settings.model_validate(told | {"cache": self._cache})
        corpus = shipment.receive(self._cache, *(functools.partial(self._ask, each) for each in ("public", "held_out")))
        arena = make_arena(settings, self._device, corpus, lab)
        if settings.agent.strip().lower() != "search":
            arena.require_sandbox()
        self._worker = LocalWorker(replace(arena, private=(*arena.private, *private)))

    def _judge(self, script: bytes, seed: int | None, split: HeldOut) -> Outcome:
        assert self._worker
        keeper = Keeper(functools.partial(self._ask, "wants"), self._send_weights)
        return self._worker.judge(Job(script, "", seed, split, keeper, cancelled=self._cancelled))

    def _send_weights(self, weights: Path) -> None:
        with weights.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                self._ask("weights", piece)
