"""The experts that are on the device, and the grouped SwiGLU that runs them.

An expert is one tensor of (3, 3, hidden, width): its weights and two Adam moments, each as w1, w3 and w2 transposed.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nightlab.learner.recipe import Recipe

ROW_UNIT = 32  # a CPU compiles a bf16 kernel for each new shape, so row counts are rounded up
GROUP_ELEMENTS = {"cpu": 2**20}  # hidden values worked on at once: a CPU is fastest within its cache
GPU_GROUP_ELEMENTS = 2**25


def rounded_up(rows: int) -> int:
    return rows if rows <= 1 else rows + -rows % ROW_UNIT


class Slots:
    def __init__(self, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        shape = (3, recipe.expert_width, recipe.width)
        self.experts = torch.empty(recipe.resident, 3, *shape, device=device)
        self.working = torch.empty(recipe.resident, *shape, device=device, dtype=dtype)  # the weights, as computed with
        self.gradients = torch.empty(recipe.resident, *shape, device=device)
        self.touched: set[int] = set()  # the slots whose gradients hold something

    def refresh(self, slot: int) -> None:
        self.working[slot] = self.experts[slot, 0]

    def mix(self, states: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        """For states of (N, width), the weighted sum of the experts in `slots`, of (N, k)."""
        mixed: Tensor = _Mix.apply(states.to(self.working.dtype), weights, slots, self)
        return mixed


class _Layout:
    """Each pair of a byte and an expert gets a row. An expert's rows are together, and spare ones weigh nothing."""

    def __init__(self, slots: Tensor, weights: Tensor, owner: Slots) -> None:
        sorted_slots, order = slots.flatten().sort(stable=True)
        counts = torch.bincount(sorted_slots, minlength=len(owner.working))
        self.sizes = [rounded_up(count) for count in counts.tolist()]
        spare = counts.new_tensor(self.sizes) - counts
        rows = torch.arange(len(order), device=slots.device) + (spare.cumsum(0) - spare)[sorted_slots]
        self.rows = torch.empty_like(order).index_copy_(0, order, rows).view_as(slots)
        self.sources = order.new_zeros(sum(self.sizes)).index_copy_(0, rows, order // slots.shape[1])
        scales = weights.new_zeros(len(self.sources)).index_copy_(0, self.rows.flatten(), weights.flatten())
        self.scales = scales.to(owner.working.dtype)[:, None]
        most_rows = GROUP_ELEMENTS.get(slots.device.type, GPU_GROUP_ELEMENTS) // owner.working.shape[2]
        self.groups = list(self._groups(most_rows))

    def _groups(self, most_rows: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Runs of neighbouring experts that all have work: their slots, their rows, and where each one's rows end."""
        first_row, ends = 0, list[int]()
        for slot, size in enumerate([*self.sizes, 0]):
            if ends and (size == 0 or ends[-1] + size > most_rows):
                offsets = self.sources.new_tensor(ends, dtype=torch.int32)
                yield slice(slot - len(ends), slot), slice(first_row, first_row + ends[-1]), offsets
                first_row, ends = first_row + ends[-1], []
            if size:
                ends.append(size + (ends[-1] if ends else 0))

    def summed(self, pieces: list[Tensor]) -> Tensor:
        return F.embedding_bag(self.rows, pieces[0] if len(pieces) == 1 else torch.cat(pieces), mode="sum")


class _Mix(torch.autograd.Function):
    """Autograd would keep twice the memory, and make a gradient the size of all the slots at every depth."""

    @staticmethod
    def forward(context: Any, states: Tensor, weights: Tensor, slots: Tensor, owner: Slots) -> Tensor:
        layout, hiddens, outputs = _Layout(slots, weights, owner), [], []
        for experts, rows, ends in layout.groups:
            matrices = owner.working[experts]
            inputs = states.index_select(0, layout.sources[rows])
            hiddens.append(F.grouped_mm(inputs, matrices[:, :2].flatten(1, 2).mT, offs=ends))
            gate, value = hiddens[-1].chunk(2, -1)
            outputs.append(F.grouped_mm(F.silu(gate).mul_(value), matrices[:, 2], offs=ends).mul_(layout.scales[rows]))
        context.save_for_backward(states, *hiddens)
        context.layout, context.owner = layout, owner
        return layout.summed(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        layout, owner, (states, *hiddens) = context.layout, context.owner, context.saved_tensors
        to_states, to_scales = [], []
        for (experts, rows, ends), hidden in zip(layout.groups, hiddens, strict=True):
            matrices, scales, (gate, value) = owner.working[experts], layout.scales[rows], hidden.chunk(2, -1)
            inputs, to_output = (each.index_select(0, layout.sources[rows]) for each in (states, gradients[0]))
            opened = F.silu(gate)
            active, to_active = opened * value, F.grouped_mm(to_output, matrices[:, 2].mT, offs=ends)
            to_scales.append((active * to_active).sum(-1))
            to_hidden = torch.empty_like(hidden)
            to_gate, to_value = to_hidden.chunk(2, -1)
            torch.mul(to_active, opened, out=to_value)
            torch.ops.aten.silu_backward(to_active.mul_(value), gate, grad_input=to_gate)
            to_states.append(F.grouped_mm(to_hidden, matrices[:, :2].flatten(1, 2), offs=ends).mul_(scales))
            for slot in set(range(experts.start, experts.stop)) - owner.touched:
                owner.gradients[slot].zero_()
                owner.touched.add(slot)
            totals = owner.gradients[experts]
            totals[:, :2].flatten(1, 2).add_(F.grouped_mm(to_hidden.T, inputs.mul_(scales), offs=ends))
            totals[:, 2].add_(F.grouped_mm(active.T, to_output.mul_(scales), offs=ends))
        return layout.summed(to_states), torch.cat(to_scales)[layout.rows].float(), None, None
