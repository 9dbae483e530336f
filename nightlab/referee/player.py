"""A torch model, as the scoring code sees it. Lives in the run's process."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from nightlab.corpus.store import Tokens
from nightlab.referee.effort import Effort
from nightlab.referee.exam import Indices
from nightlab.referee.outcome import Foul

Model = Callable[[torch.Tensor], torch.Tensor]


def inputs_and_targets(batch: Tokens, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Fresh, separate and contiguous tensors, so that no later batch overwrites them."""

    def moved(tokens: Tokens) -> torch.Tensor:
        tensor = torch.from_numpy(tokens.astype(np.int64))
        if device.type == "cuda":  # pinned, so that the copy does not wait for the GPU's queue
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return moved(batch[:, :-1]), moved(batch[:, 1:])


class ModelPlayer:
    def __init__(self, model: Model, vocabulary: int, device: torch.device) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, device
        self._logits = torch.empty(0)
        self.idle_seconds: float | None = None  # how much of the first batch's time went on compiling or waiting

    def nats(self, batch: Tokens) -> NDArray[np.float32]:
        if self.idle_seconds is not None:
            return self._nats(batch)
        with Effort() as effort:
            nats = self._nats(batch)
        self.idle_seconds = effort.idle_seconds
        return nats

    @torch.no_grad()
    def _nats(self, batch: Tokens) -> NDArray[np.float32]:
        inputs, targets = inputs_and_targets(batch, self._device)
        self._logits = torch.empty(0)  # gigabytes on a GPU: freed before the next are made
        logits, shape = self._model(inputs), (*targets.shape, self._vocabulary)
        if not isinstance(logits, torch.Tensor) or logits.shape != shape:
            found = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
            raise Foul(f"model(inputs) must return logits of shape {shape}, and it returned {found}.")
        self._logits = logits
        with torch.autocast(self._device.type, enabled=False):  # a row at a time keeps the fp32 copy small
            rows = zip(logits, targets, strict=True)
            nats = [F.cross_entropy(row.float(), wanted, reduction="none") for row, wanted in rows]
        return torch.stack(nats).cpu().numpy()

    def logits(self, rows: Indices, columns: Indices) -> NDArray[np.float32]:
        return self._logits[torch.tensor(rows), torch.tensor(columns)].detach().float().cpu().numpy()
