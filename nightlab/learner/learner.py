"""The learner: a trunk, a pool and their state. It learns from one stretch of one subject at a time."""

import ctypes
import math
from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nightlab.learner import tensors
from nightlab.learner.attention import Window
from nightlab.learner.network import Network, Visit, demand_of
from nightlab.learner.optimiser import Optimiser
from nightlab.learner.paging import choose_for_training, merit_slots, on_device
from nightlab.learner.passages import START, Symbols
from nightlab.learner.pool import Pool
from nightlab.learner.recipe import Recipe
from nightlab.learner.state import Demand, Expert, Snapshot, State, Subject
from nightlab.learner.store import Store

MEMORY, SUBJECT_MEMORY = 100, 10  # chunks


def first_state(recipe: Recipe, preset: str, seed: int) -> State:
    return State(
        preset=preset,
        recipe=recipe,
        seed=seed,
        context=recipe.context_start,
        experts=[Expert(id=id) for id in range(recipe.founders)],
        next_id=recipe.founders,
        working_set=dict.fromkeys(range(merit_slots(recipe, recipe.founders)), 0),
    )


class Learner:
    def __init__(self, state: State, store: Store, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.state, self.store, self.device = state, store, device
        self.is_paging = True
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(state.seed)
            self.network = Network(state.recipe).to(device)
            self.pool = Pool(state, store, device, dtype or _fastest_dtype(device))
        self.optimiser = Optimiser(self.network, self.pool)
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # or glibc faults in every large tensor anew
            mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
            mallopt(-4, 0)  # M_MMAP_MAX

    @classmethod
    def restore(cls, snapshot: Snapshot, store: Store, device: torch.device, recipe: Recipe | None = None) -> Self:
        state = snapshot.state.model_copy(deep=True)
        state.recipe = recipe or state.recipe
        learner = cls(state, store, device)
        for stem, parts in learner._files().items():
            tensors.load_into(parts, store, getattr(snapshot, stem))
        return learner

    def snapshot(self) -> Snapshot:
        """Writes everything to the store. It lasts once a manifest that names it is committed."""
        self.pool.flush()
        files = {stem: tensors.save(self.store, stem, parts) for stem, parts in self._files().items()}
        return Snapshot.model_validate({"state": self.state.model_copy(deep=True), **files})

    @property
    def appetite(self) -> int:
        """The bytes to give `learn` at a time: whole windows, and one chunk's worth if they are shorter."""
        return self.state.context * max(1, round(self.state.recipe.chunk / self.state.context))

    def learn(self, symbols: Symbols, subject: str = "", caution: float = 0) -> float:
        """Predicts each symbol after the first, learns from it, and returns the loss of those predictions.

        As `caution` goes from 0 to 1, the rates go from the usual ones to those for a later read.
        """
        state, recipe, window, total = self.state, self.state.recipe, Window(), 0.0
        rows, lane = self.rows_of(symbols), state.subjects.setdefault(subject, Subject())
        pace = state.pace * recipe.rate * recipe.later_rate**caution
        trunk = recipe.trunk ** (1 - caution) * recipe.later_trunk**caution
        for inputs, targets in self.chunks_of(rows):
            if not (count := int((targets != START).sum())):
                continue
            self.pool.arrange(choose_for_training(state, lane.demand) if self.is_paging else on_device(state))
            with self.precision():
                visits = self.network(inputs, window, self.pool, self._depth_cap())
                objective, nats = self.network.losses(visits, targets)
            demand = demand_of(visits, self.pool)
            shares = demand.new_tensor([expert.share for expert in state.experts])
            (objective / count + recipe.balance * (len(shares) * shares @ demand - 1)).backward()
            rate = pace * min(1, (state.updates + 1) / recipe.warm_up)
            self.optimiser.step(rate, rate * trunk)
            lane.demand, lane.read, state.read = self.by_expert(demand), lane.read + count, state.read + count
            total += self._note(float(nats) / count, visits, lane) * count
        return total / max(1, int(np.count_nonzero(symbols[1:] != START)))

    def rows_of(self, symbols: Symbols) -> Tensor:
        """Each is one window and the symbol after it."""
        length = min(self.state.context, len(symbols) - 1)
        padded = F.pad(torch.from_numpy(symbols), (0, -(len(symbols) - 1) % length), value=START)
        return padded.to(self.device).unfold(0, length + 1, length)

    def chunks_of(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and targets. A window that is longer than a chunk takes several."""
        count = math.ceil((rows.shape[1] - 1) / self.state.recipe.chunk)
        return zip(rows[:, :-1].tensor_split(count, 1), rows[:, 1:].tensor_split(count, 1), strict=True)

    def precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.pool.dtype == torch.bfloat16)

    def by_expert(self, values: Tensor) -> Demand:
        return dict(zip(self.pool.row_of, values.detach().nan_to_num().tolist(), strict=True))

    def _depth_cap(self) -> int:
        state, recipe = self.state, self.state.recipe
        drawn = 1 + int(np.random.default_rng([state.seed, state.updates]).poisson(recipe.depth_cap))
        return min(drawn, recipe.max_depth) if recipe.depth_cap else recipe.max_depth

    def _note(self, loss: float, visits: list[Visit], lane: Subject) -> float:
        state, weight = self.state, 1 / min(max(1, self.state.updates), MEMORY)
        if math.isfinite(loss):
            state.loss = (1 - weight) * (state.loss or loss) + weight * loss
            lane.loss = loss + (1 - 1 / SUBJECT_MEMORY) * ((lane.loss or loss) - loss)
            state.depth += weight * (sum(len(visit.routed) for visit in visits) / len(visits[0].routed) - state.depth)
        return loss

    def _files(self) -> dict[str, dict[str, Tensor]]:
        return {
            "core": dict(self.network.named_parameters()),
            "routers": {"routers": self.pool.router_state},
            "optim": self.optimiser.moments,
        }


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32
