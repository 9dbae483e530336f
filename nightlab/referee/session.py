"""A run's link to its data, clock and score: through the referee, or directly in a manual run."""

import contextlib
import json
import multiprocessing.heap
import os
import socket
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NoReturn

from nightlab.corpus.batches import Rows
from nightlab.corpus.store import Tokens, map_tokens
from nightlab.device import take_turn
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.referee.arena import Rules, open_arena
from nightlab.referee.checkpoint import WEIGHTS, save_checkpoint
from nightlab.referee.compile_cache import plain_name
from nightlab.referee.exam import Player
from nightlab.referee.match import ONLY_TRAIN
from nightlab.referee.outcome import Foul
from nightlab.referee.scoring import score
from nightlab.referee.wire import CHANNEL_VARIABLE, RULES_VARIABLE, Channel
from nightlab.text import note

Saver = Callable[[Path], None]  # writes the model's weights
_TALKING = threading.RLock()  # a script may draw its batches in another thread


class Session(ABC):
    rules: Rules
    _started: float | None = None

    def elapsed(self) -> float:
        return 0.0 if self._started is None else time.monotonic() - self._started

    @abstractmethod
    def start_clock(self) -> None: ...

    @abstractmethod
    def batches(self, rows: int, length: int, split: str) -> Iterator[tuple[Tokens, int]]: ...

    @abstractmethod
    def tell(self, kind: str, **fields: float) -> None: ...

    @abstractmethod
    def score(self, player: Player, batch_size: int, gpu_memory_mb: float, save: Saver) -> float: ...


class TrainingSession(Session):
    _rows: Callable[[int], Rows]  # by length: a second loader goes on where the first stands

    def start_clock(self) -> None:
        with _TALKING:
            if self._started is None:
                tokens, self._started = self._start()
                self._rows = cache(lambda length: Rows(tokens, length, self.rules.seed))

    def batches(self, rows: int, length: int, split: str) -> Iterator[tuple[Tokens, int]]:
        if split != "train":
            self.tell("held_out")
            raise ValueError(ONLY_TRAIN)
        if rows < 1 or length < 1:
            raise ValueError(f"A batch needs at least one row and one column, not {rows} x {length}.")
        while self._started is None and (batch := self._warm_up_batch(rows, length)) is not None:
            yield batch, 1
        self.start_clock()
        while True:
            with _TALKING:
                drawn = self._rows(length).take(rows)
                self.tell("drew", tokens=rows * length)
            yield drawn

    @abstractmethod
    def _start(self) -> tuple[Tokens, float]:
        """The training tokens, and when the clock started."""

    @abstractmethod
    def _warm_up_batch(self, rows: int, length: int) -> Tokens | None: ...


class RefereedSession(TrainingSession):
    def __init__(self, channel: Channel, rules: Rules) -> None:
        self._channel, self.rules, self._folder = channel, rules, Path.cwd()
        self._scorer: int | None = None
        multiprocessing.heap.Arena._dir_candidates = []  # type: ignore[attr-defined]  # it would choose /dev/shm

    def tell(self, kind: str, **fields: float) -> None:
        with _TALKING:
            if self._scorer in (None, threading.get_ident()):  # a thread that prefetches may not have stopped yet
                self._channel.send(kind, None, **fields)

    def score(self, player: Player, batch_size: int, gpu_memory_mb: float, save: Saver) -> float:
        with _TALKING:
            has_compiled = "torch._inductor.compile_fx" in sys.modules
            self.tell("score", batch_size=batch_size, gpu_memory_mb=gpu_memory_mb, has_compiled=has_compiled)
            self._scorer = threading.get_ident()
        while (question := self._channel.receive()).kind != "scored":
            try:
                is_batch = question.kind == "nats"
                answer = player.nats(question.array) if is_batch else player.logits(*question.array)
            except Foul as foul:
                self._channel.send("foul", reason=str(foul))
                raise
            self._channel.send("answer", answer, idle=getattr(player, "idle_seconds", 0))
        if question.fields["save"]:
            try:
                save(unfinished := self._folder / f"{WEIGHTS}.partial")
                unfinished.replace(self._folder / WEIGHTS)
            except (LabError, OSError) as error:
                note(f"The model was not saved: {error}")
        self.tell("finished")
        return float(question.fields["bpb"])

    def _start(self) -> tuple[Tokens, float]:
        self.tell("start")
        with os.fdopen(self._channel.receive_file(), "rb") as file:
            return map_tokens(file), self._channel.receive().number("at")

    def _warm_up_batch(self, rows: int, length: int) -> Tokens | None:
        with _TALKING:
            if self._started is not None:
                return None
            self.tell("warm_up", rows=rows, length=length)
            reply = self._channel.receive()
        return reply.array if reply.kind == "batch" else None


class ManualSession(TrainingSession):
    """Nobody enforces the budget here, but the data and the scoring code are the referee's."""

    def __init__(self, lab: Lab) -> None:
        from nightlab.settings import load_settings

        script = Path(sys.argv[0])
        self._lab, self._script = lab, script.read_bytes() if script.is_file() else b""  # as it is before any edit
        self._arena = open_arena(load_settings(lab.root), lab)
        self._turn = take_turn(self._arena.device)  # held until the process ends
        self.rules = self._arena.rules()
        # Its own cache, since nothing here keeps a script from leaving weights in it.
        os.environ.update(
            self._arena.environment, TORCHINDUCTOR_CACHE_DIR=str(plain_name(self._arena.settings.cache / "manual"))
        )

    def tell(self, kind: str, **fields: float) -> None:
        """There is no referee to tell."""

    def score(self, player: Player, batch_size: int, gpu_memory_mb: float, save: Saver) -> float:
        with contextlib.suppress(LabError, OSError):  # not a lab, or read-only; saving will say if it matters
            self._lab.make_state()
        save_checkpoint(self._lab.manual_model, self._script, None, self._arena, save)
        try:
            return score(player, self._arena.exam(), batch_size).bpb
        except Foul as foul:
            raise SystemExit(f"The model can't be scored: {foul}") from None

    def _start(self) -> tuple[Tokens, float]:
        return map_tokens(self._arena.corpus.train_file), time.monotonic()

    def _warm_up_batch(self, rows: int, length: int) -> Tokens | None:
        return None


class WorkerSession(Session):
    """In a process that the script has spawned, which imports `prepare` again."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError("Only the script's main process can use the data, the clock and the score.")

    start_clock = batches = tell = score = _refuse


def open_session(lab: Path) -> Session:
    if inherited := os.environ.get(RULES_VARIABLE):
        return WorkerSession(Rules(**json.loads(inherited)))
    session = _open_in_main_process(lab)
    os.environ[RULES_VARIABLE] = json.dumps(asdict(session.rules))
    return session


def _open_in_main_process(lab: Path) -> Session:
    if not (descriptor := os.environ.get(CHANNEL_VARIABLE)):
        return ManualSession(Lab(lab))
    os.set_inheritable(int(descriptor), False)
    # A copy, so that the referee hears us hang up when the process ends and not during its clean-up.
    channel = Channel(socket.socket(fileno=os.dup(int(descriptor))))
    opening = channel.receive()
    if opening.kind == "rules":
        return RefereedSession(channel, Rules(**opening.fields))
    from nightlab.referee.sampler import SamplingSession

    rules = Rules(**opening.fields.pop("rules"))
    return SamplingSession(channel, rules, opening.fields | {"tokens": opening.array.tolist()})
