"""The session of a script that is run only until it has built its model, which then writes text."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nightlab.corpus.store import Tokens
from nightlab.errors import LabError
from nightlab.referee.arena import Rules
from nightlab.referee.checkpoint import WEIGHTS
from nightlab.referee.exam import Player
from nightlab.referee.session import Saver, Session
from nightlab.referee.weights import Predictor, rebuild
from nightlab.referee.wire import Channel

LOOKS, ROW_UNIT = 10, 32
MOST_CHANCE_MOVED = 0.03  # summed over all tokens; bf16 rounds differently for each shape
NO_MODEL = "Its train.py builds no torch.nn.Module that fits the weights before it begins to train."


class SamplingSession(Session):
    def __init__(self, channel: Channel, rules: Rules, request: dict[str, Any]) -> None:
        self.rules, self._channel, self._request, self._looks = rules, channel, request, 0

    def tell(self, kind: str, **fields: float) -> None:
        """There is no referee to tell."""

    def batches(self, rows: int, length: int, split: str) -> Iterator[tuple[Tokens, int]]:
        while True:
            self._look_for_the_model()
            yield np.zeros((rows, length + 1), np.uint16), 1

    def start_clock(self) -> None:
        self._look_for_the_model()

    def score(self, player: Player, batch_size: int, gpu_memory_mb: float, save: Saver) -> float:
        self._look_for_the_model()
        self._leave("foul", NO_MODEL)

    def _look_for_the_model(self) -> None:
        try:
            predict = rebuild(Path(self.rules.public, WEIGHTS), self.rules.context, torch.device(self.rules.device))
        except LabError as error:
            self._leave("foul", str(error))
        if predict:
            self._write(predict, **self._request)
            self._leave("done")
        self._looks += 1
        if self._looks == LOOKS:
            self._leave("foul", NO_MODEL)

    def _write(self, predict: Predictor, tokens: list[int], count: int, temperature: float) -> None:
        context, length, dice = self.rules.context, 0, torch.Generator().manual_seed(self.rules.seed)
        for _ in range(count):
            seen = torch.tensor(tokens[-context:], device=self.rules.device)
            if len(seen) > length:
                length = row_length(predict, seen, context)
            logits = _next_logits(predict, seen, length)
            chances = ((logits - logits.max()) / max(temperature, 1e-9)).softmax(0)
            tokens.append(int(torch.multinomial(chances, 1, generator=dice)))
            self._channel.send("token", token=tokens[-1])

    def _leave(self, kind: str, reason: str = "") -> NoReturn:
        self._channel.send(kind, reason=reason)
        os._exit(0)  # the script must not catch this and go on to train


def row_length(predict: Predictor, seen: Tensor, context: int) -> int:
    """A short row is quicker, but the whole context is the one length that every model is known to take."""
    short = min(context, len(seen) + -len(seen) % ROW_UNIT)
    with contextlib.suppress(Exception):  # the model is anyone's
        quick, sure = (_next_logits(predict, seen, length).softmax(0) for length in (short, context))
        if (quick - sure).abs().sum() <= MOST_CHANCE_MOVED:
            return short
    return context


def _next_logits(predict: Predictor, seen: Tensor, length: int) -> Tensor:
    return predict(F.pad(seen, (0, length - len(seen))))[len(seen) - 1].cpu().double()
