"""The referee's side of the conversation with one run: warm-up, training, scoring."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from nightlab.corpus.store import Tokens, map_tokens
from nightlab.referee.arena import Arena, Rules
from nightlab.referee.clock import Clock
from nightlab.referee.exam import Indices
from nightlab.referee.outcome import Foul
from nightlab.referee.scoring import Score, score
from nightlab.referee.wire import GARBLED, Channel, Message

MAX_CURVE_POINTS = 1000
SLOWEST_CALL = 10  # seconds; more is charged to the budget, or a model could fit itself anew in every call
LEAVING_SECONDS = 10  # once scored and saved; a thread that is no daemon would hold the device for good
ONLY_TRAIN = 'Only the "train" split can be loaded. Held-out text is reached through evaluate_bpb alone.'


class Match:
    def __init__(
        self, channel: Channel, arena: Arena, rules: Rules, seal: Callable[[], None], wants: Callable[[float], bool]
    ) -> None:
        """`seal` is called before the run sees any text beyond its warm-up allowance. `wants` is asked
        whether a score's weights should be saved.
        """
        self.clock = Clock(rules.budget, arena.device.profile.step_tokens)
        self.score: Score | None = None
        self.is_wanted, self._wants = False, wants
        self.tokens = self.warm_up_tokens = 0
        self.gpu_memory_mb = 0.0
        self.has_compiled = False
        self.scoring_seconds = 0.0
        self.curve: list[tuple[float, float]] = []
        self._channel, self._arena, self._rules, self._seal = channel, arena, rules, seal

    def play(self) -> None:
        """Answers the run until it hangs up."""
        self._channel.deadline = self.clock.launched + self._arena.settings.startup_limit
        try:
            self._channel.send("rules", **asdict(self._rules))
            while True:
                self._answer(self._channel.receive())
        except EOFError:
            return

    @property
    def seconds_left(self) -> float:
        return self._channel.deadline - time.monotonic()

    def lateness(self) -> str:
        """Which limit the run passed, once the channel has timed out."""
        settings = self._arena.settings
        if self.clock.stopped:
            return f"It had no score {settings.scoring_limit:g} s after it asked for one (scoring_limit)."
        if self.clock.started:
            spent = self.clock.training_seconds
            return f"It was still training after {spent:.0f} s, with a budget of {settings.budget:g} s."
        return f"It had not begun to train after {settings.startup_limit:g} s (startup_limit)."

    def _answer(self, message: Message) -> None:
        match message.kind:
            case "curve":
                self._plot(message.number("loss"))
            case "held_out":
                raise Foul(ONLY_TRAIN)
            case "score" if self.clock.stopped:
                raise Foul("It called evaluate_bpb twice. A run is scored once, at its end.")
            case "warm_up" | "start" | "drew" if self.clock.stopped:
                raise Foul("It drew training data after evaluate_bpb. A run is scored once, at its end.")
            case "warm_up" if not self.clock.started:
                self._warm_up(int(message.number("rows")), int(message.number("length")))
            case "start" if not self.clock.started:
                self._start()
            case "drew" if self.clock.started:
                self.tokens += int(message.number("tokens"))
                self.clock.drew(int(message.number("tokens")))
            case "finished" if self.score:
                if self.tokens > self.warm_up_tokens:  # else it may be about to train, and should be told why not
                    self._channel.deadline = min(self._channel.deadline, time.monotonic() + LEAVING_SECONDS)
            case "score":
                self._score(message)
            case _:
                raise Foul(GARBLED)

    def _warm_up(self, rows: int, length: int) -> None:
        if not 0 < rows * length <= self.clock.allowance - self.tokens:
            self._channel.send("allowance_spent")
            return
        self.tokens = self.warm_up_tokens = self.tokens + rows * length
        tokens = map_tokens(self._arena.corpus.train_file)
        self._channel.send("batch", warm_up_batch(tokens, self.tokens - rows * length, rows, length))

    def _start(self) -> None:
        self._seal()
        self._channel.deadline = self.clock.start()
        with self._arena.corpus.train_file.open("rb") as file:
            self._channel.send_file(file.fileno())
        self._channel.send("started", at=self.clock.started)

    def _plot(self, loss: float) -> None:
        seconds = self.clock.training_seconds
        if not self.curve or seconds - self.curve[-1][0] >= self.clock.budget / MAX_CURVE_POINTS:
            self.curve.append((round(seconds, 3), round(loss, 4)))

    def _score(self, request: Message) -> None:
        self.clock.stop()
        began = time.monotonic()
        self._channel.deadline = began + self._arena.settings.scoring_limit
        self.gpu_memory_mb = request.number("gpu_memory_mb")
        self.has_compiled = bool(request.fields.get("has_compiled"))
        if not self.clock.started:
            self._seal()
        player = RemotePlayer(self._channel)
        self.score = score(player, self._arena.exam(), int(request.number("batch_size")))
        first, *others = player.seconds
        self.clock.check_late_work(first - player.idle_seconds - min(3 * statistics.median(others), SLOWEST_CALL))
        self.scoring_seconds = time.monotonic() - began
        self.is_wanted = self._wants(self.score.bpb)
        self._channel.send("scored", bpb=self.score.bpb, save=self.is_wanted)


def warm_up_batch(tokens: Tokens, drawn: int, rows: int, length: int) -> Tokens:
    """The same text for every seed and batch shape, or runs could gather the corpus in the compile cache."""
    return tokens.take(drawn + length * np.arange(rows)[:, None] + np.arange(length + 1), mode="wrap")


class RemotePlayer:
    def __init__(self, channel: Channel) -> None:
        self.seconds: list[float] = []  # that each batch took
        self.idle_seconds = 0.0  # of the first, by the run's own account
        self._channel = channel

    def nats(self, batch: Tokens) -> NDArray[np.float32]:
        asked = time.monotonic()
        self._channel.send("nats", batch)
        nats = self._reply()
        self.seconds.append(time.monotonic() - asked)
        return nats

    def logits(self, rows: Indices, columns: Indices) -> NDArray[np.float32]:
        self._channel.send("logits", np.stack([rows, columns]))
        return self._reply()

    def _reply(self) -> NDArray[np.float32]:
        reply = self._channel.receive()
        if reply.kind == "foul":
            raise Foul(str(reply.fields.get("reason")))
        if reply.kind != "answer":
            raise Foul("It called `prepare` while it was being scored. The model may only compute logits.")
        self.idle_seconds = reply.number("idle")
        return reply.array
