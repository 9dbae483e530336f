"""The session of a script that is run only until it has built its model, which then writes text."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from nightlab.corpus.store import Tokens
from nightlab.errors import LabError
from nightlab.referee.arena import Rules
from nightlab.referee.checkpoint import WEIGHTS
from nightlab.referee.exam import Player
from nightlab.referee.session import Saver, Session
from nightlab.referee.weights import rebuild
from nightlab.referee.wire import Channel

LOOKS = 10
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

    def _write(
        self, predict: Callable[[torch.Tensor], torch.Tensor], tokens: list[int], count: int, temperature: float
    ) -> None:
        """Every row is padded to the whole context, the one length that each model is known to take."""
        length, dice = self.rules.context, torch.Generator().manual_seed(self.rules.seed)
        for _ in range(count):
            seen = tokens[-length:]
            row = torch.tensor(seen + [0] * (length - len(seen)), device=self.rules.device)
            logits = predict(row)[len(seen) - 1].cpu().double()
            chances = ((logits - logits.max()) / max(temperature, 1e-9)).softmax(0)
            tokens.append(int(torch.multinomial(chances, 1, generator=dice)))
            self._channel.send("token", token=tokens[-1])

    def _leave(self, kind: str, reason: str = "") -> NoReturn:
        self._channel.send(kind, reason=reason)
        os._exit(0)  # the script must not catch this and go on to train
