"""Prediction without learning. It pages experts for itself, and leaves the learner's state as it was."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nightlab.learner.attention import Window
from nightlab.learner.learner import Learner
from nightlab.learner.network import Visit, demand_of
from nightlab.learner.paging import on_device, reselect
from nightlab.learner.passages import START, Symbols

RESELECT_EVERY = 64  # bytes, at least


class Reader:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._read = learner, 0
        self._members = dict.fromkeys(on_device(learner.state), -learner.state.recipe.dwell)
        self._demands: list[Tensor] = []
        self._selected_at = 0
        self.requested: set[int] = set()  # the experts that the text has asked for

    @torch.inference_mode()
    def predict(self, inputs: Tensor, window: Window) -> tuple[Tensor, list[Visit]]:
        """Logits for what follows each of `inputs`, of (B, T). Only earlier calls decide which experts take part."""
        learner, recipe = self._learner, self._learner.state.recipe
        if learner.is_paging and self._read - self._selected_at >= RESELECT_EVERY:
            demand = learner.by_expert(torch.stack(self._demands).sum(0))
            self._members = reselect(self._members, demand, recipe.resident, self._read, recipe)
            self._demands, self._selected_at = [], self._read
            self.requested |= set(sorted(demand, key=demand.__getitem__)[-recipe.resident :])
        with torch.inference_mode(False):  # training goes on to use what it makes
            learner.pool.arrange(self._members)
        with learner.precision():
            visits = learner.network(inputs, window, learner.pool, recipe.max_depth)
            logits = learner.network.logits(visits)
        self._demands.append(demand_of(visits, learner.pool) * inputs.numel())
        self._read += inputs.numel()
        return logits.unflatten(0, inputs.shape), visits

    def logits(self, symbols: Symbols) -> Iterator[Tensor]:
        """For each symbol but the first, in pieces of (bytes, 256)."""
        learner, context = self._learner, self._learner.state.context
        # The first window goes alone and in two parts, so that the text soon has its own experts.
        edges = [0, *range(context, len(symbols) - 1, learner.appetite), len(symbols) - 1]
        for start, end in pairwise(edges):
            window, rows = Window(), learner.rows_of(symbols[start : end + 1])
            parts = [inputs for inputs, _ in learner.chunks_of(rows)]
            if start == 0 and parts[0].shape[1] > RESELECT_EVERY:
                parts[:1] = parts[0].tensor_split([RESELECT_EVERY], 1)
            yield torch.cat([self.predict(inputs, window)[0] for inputs in parts], 1).flatten(0, 1)[: end - start]

    def nats(self, symbols: Symbols) -> NDArray[np.float32]:
        """For each symbol but the first. A START costs nothing."""
        targets, costs = torch.from_numpy(symbols[1:]).to(self._learner.device), []
        for logits in self.logits(symbols):
            here, targets = targets[: len(logits)], targets[len(logits) :]
            costs.append(F.cross_entropy(logits, here, ignore_index=START, reduction="none"))
        return torch.cat(costs).cpu().numpy()
