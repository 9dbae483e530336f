"""The shared pool of experts, over three tiers: the device's slots, a cache in RAM, and the disk."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from nightlab.learner import tensors
from nightlab.learner.slots import Slots
from nightlab.learner.state import Expert, State
from nightlab.learner.store import Store

PARTS = ("weights", "mean", "square")


class Pool:
    def __init__(self, state: State, store: Store, device: torch.device, dtype: torch.dtype) -> None:
        self.state, self.store, self.dtype = state, store, dtype
        self.slots = Slots(state.recipe, device, dtype)
        self.slot_of: dict[int, int] = {}
        self.loads: Counter[str] = Counter()  # into a slot, by where they came from
        self._cache: dict[int, Tensor] = {}  # the least recently used first
        self._changed: set[int] = set()  # since they were last written
        self._arranged: list[int] = []
        routers = torch.randn(len(state.experts), state.recipe.width + 1) * 0.3 / state.recipe.width**0.5
        routers[:, -1] = 1
        self._set_routers(torch.stack([routers, 0 * routers, 0 * routers]).to(device))

    def arrange(self, ids: Iterable[int]) -> None:
        """Makes these the experts on the device. One that is there already keeps its slot."""
        if (ids := sorted(ids)) == self._arranged:
            return
        for leaving in self.slot_of.keys() - set(ids):
            self._cache[leaving] = self.slots.experts[self.slot_of.pop(leaving)].to("cpu", copy=True)
        free = sorted(set(range(len(self.slots.experts))) - set(self.slot_of.values()))
        for slot, arriving in zip(free, [each for each in ids if each not in self.slot_of], strict=False):
            self.loads["RAM" if arriving in self._cache else "disk"] += 1
            self.slots.experts[slot] = self.fetch(arriving)
            self.slots.refresh(slot)
            self.slot_of[arriving] = slot
            self._cache.pop(arriving, None)
        while len(self._cache) > self.state.recipe.cached:
            self._write(oldest := next(iter(self._cache)))
            del self._cache[oldest]
        # In the order of their ids, so that no sum depends on which slots they happen to have.
        self._rows = self.routers.new_tensor([self.row_of[each] for each in ids], dtype=torch.long)
        self._slots = self._rows.new_tensor([self.slot_of[each] for each in ids])
        self._arranged = ids

    def mix(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The output of each state's top k experts on the device, and their rows in the pool."""
        routers = self.routers.index_select(0, self._rows)
        with torch.autocast(states.device.type, enabled=False):
            logits, chosen = (states @ routers[:, :-1].T).topk(self.state.recipe.top_k)
        gates = routers[:, -1].expand(len(states), -1).gather(1, chosen)
        return self.slots.mix(states, self._slots[chosen], logits.softmax(-1) * gates), self._rows[chosen]

    def fetch(self, id: int) -> Tensor:
        """An expert's weights and moments, from wherever they are."""
        if id in self.slot_of:
            return self.slots.experts[self.slot_of[id]]
        if id in self._cache:
            return self._cache[id]
        expert = torch.zeros(self.slots.experts.shape[1:])
        if file := self.record(id).file:
            tensors.load_into(dict(zip(PARTS, expert, strict=True)), self.store, file)
        else:  # w2 stays zero, so a founder does no harm before it has learned
            generator = torch.Generator().manual_seed(self.state.seed * 7919 + id)
            expert[0, :2].normal_(std=(3 * self.state.recipe.width) ** -0.5, generator=generator)
        return expert

    def record(self, id: int) -> Expert:
        return self.state.experts[self.row_of[id]]

    def mark_changed(self, id: int) -> None:
        self._changed.add(id)
        self.slots.refresh(self.slot_of[id])

    def add(self, weights: Tensor, router: Tensor) -> None:
        state = self.state
        state.experts.append(Expert(id=state.next_id, born=state.read, requested=state.read))
        self._cache[state.next_id] = torch.stack([weights, 0 * weights, 0 * weights])
        self._changed.add(state.next_id)
        state.next_id += 1
        self._set_routers(torch.cat([self.router_state, torch.stack([router, 0 * router, 0 * router])[:, None]], 1))

    def remove(self, id: int) -> None:
        kept = [row for each, row in self.row_of.items() if each != id]
        self.store.discard(self.state.experts.pop(self.row_of[id]).file)
        self._changed.discard(id)
        if self.state.trial and self.state.trial[0] == id:
            self.state.trial = None
        self.slot_of.pop(id, None)
        self._cache.pop(id, None)
        for subject in self.state.subjects.values():
            subject.demand.pop(id, None)
        self._set_routers(self.router_state[:, kept])

    def flush(self) -> None:
        for id in list(self._changed):
            self._write(id)

    def _write(self, id: int) -> None:
        if id in self._changed:
            record, parts = self.record(id), dict(zip(PARTS, self.fetch(id), strict=True))
            stale, record.file = record.file, tensors.save(self.store, f"experts/e{id:05}", parts)
            self.store.discard(stale)
            self._changed.remove(id)

    def _set_routers(self, router_state: Tensor) -> None:
        self.router_state = router_state.contiguous()  # values and two moments, each a row for an expert, then its gate
        self.routers = self.router_state[0].detach().requires_grad_()
        self.row_of = {expert.id: row for row, expert in enumerate(self.state.experts)}
        self._arranged = []
