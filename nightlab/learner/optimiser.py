"""One update: AdamW for the experts that had work, Muon for the trunk's matrices, RMSProp for n-gram rows."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nightlab.learner.network import Network
from nightlab.learner.pool import Pool

BETAS, MOMENTUM, ROW_BETA, CLIP = (0.9, 0.95), 0.95, 0.99, 1.0
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # from Keller Jordan's Muon; applied five times
ADAM_SIZE = 0.2  # the usual size of an entry of Adam's step, so that one rate serves both


class Trained(NamedTuple):
    value: Tensor
    gradient: Tensor
    moments: Tensor
    updates: int  # so far


class Optimiser:
    def __init__(self, network: Network, pool: Pool) -> None:
        self._pool, self._trunk = pool, dict(network.named_parameters())
        self._ngrams = self._trunk.pop("ngrams")
        layers = [name for name, each in network.named_modules() if isinstance(each, nn.Linear) and name != "head"]
        self._matrices = {f"{name}.weight" for name in layers}
        self.moments = {
            name: each.new_zeros(1 if name in self._matrices else 2, *each.shape) for name, each in self._trunk.items()
        }
        self.moments["ngrams"] = self._ngrams.new_zeros(len(self._ngrams), 1)

    def step(self, rate: float, trunk_rate: float) -> None:
        """Uses up the gradients. If they are not finite, nothing changes."""
        pool, slots, state, rows = self._pool, self._pool.slots, self._pool.state, self._ngrams.grad
        busy = {id: slot for id, slot in sorted(pool.slot_of.items()) if slot in slots.touched}
        experts = [
            Trained(slots.experts[slot, 0], slots.gradients[slot], slots.experts[slot, 1:], pool.record(id).updates)
            for id, slot in busy.items()
        ]
        matrices, tables, undecayed = (
            list[Trained](),
            list[Trained](),
            [self._take(pool.routers, pool.router_state[1:])],
        )
        for name, each in self._trunk.items():
            group = matrices if name in self._matrices else tables if each.ndim > 1 else undecayed
            group.append(self._take(each, self.moments[name]))
        self._ngrams.grad = None
        slots.touched.clear()
        gradients = [each.gradient.view(-1) for each in (*experts, *matrices, *tables, *undecayed)]
        if not math.isfinite(norm := float(torch.stack([each @ each for each in gradients]).sum().sqrt())):
            return
        if norm > CLIP:
            torch._foreach_mul_(gradients, CLIP / norm)
        decay = state.recipe.weight_decay
        _adamw(experts, rate, decay)
        _adamw(tables, trunk_rate, decay)
        _adamw(undecayed, trunk_rate, 0)
        _muon(matrices, trunk_rate, decay, pool.dtype)
        if rows is not None:
            _rmsprop(self._ngrams.detach(), rows, self.moments["ngrams"], trunk_rate * state.recipe.ngram_rate)
        state.updates += 1
        for id in busy:
            pool.record(id).updates += 1
            pool.mark_changed(id)

    def _take(self, parameter: Tensor, moments: Tensor) -> Trained:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        return Trained(parameter.detach(), gradient, moments, self._pool.state.updates)


def _adamw(group: list[Trained], rate: float, decay: float) -> None:
    """torch.optim keeps its state by parameter, and here it belongs to whichever expert is in the slot."""
    values, gradients = [each.value for each in group], [each.gradient for each in group]
    means, squares = ([each.moments[index] for each in group] for index in (0, 1))
    steps = list(values[0].new_tensor([each.updates + 1 for each in group]))
    torch._fused_adamw_(
        values, gradients, means, squares, [], steps,
        lr=rate, beta1=BETAS[0], beta2=BETAS[1], weight_decay=decay, eps=1e-8, amsgrad=False, maximize=False,
    )  # fmt: skip


def _muon(group: list[Trained], rate: float, decay: float, dtype: torch.dtype) -> None:
    """Matrices of one shape are orthogonalised together."""
    by_shape, (linear, cubic, quintic) = defaultdict(list), NEWTON_SCHULZ
    for value, gradient, (momentum,), _ in group:
        momentum.lerp_(gradient, 1 - MOMENTUM)
        pair = value, gradient.lerp_(momentum, MOMENTUM)
        wide = tuple(each.T for each in pair) if len(value) > len(value.T) else pair
        by_shape[wide[0].shape].append(wide)
    for (_, longer), pairs in by_shape.items():
        steps = torch.stack([direction for _, direction in pairs])
        steps = steps.div_(steps.norm(dim=(1, 2), keepdim=True) + 1e-20).to(dtype)
        for _ in range(5):
            gram = steps @ steps.mT
            steps = torch.baddbmm(steps, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), steps, beta=linear)
        for (value, _), step in zip(pairs, steps.float(), strict=True):
            value.mul_(1 - rate * decay).sub_(step, alpha=rate * ADAM_SIZE * longer**0.5)


def _rmsprop(table: Tensor, gradient: Tensor, squares: Tensor, rate: float) -> None:
    """Only the rows that were looked up. With no correction for its start at zero, a new row learns fastest."""
    rows, places = gradient._indices()[0].unique(return_inverse=True)
    values = table.new_zeros(len(rows), table.shape[1]).index_add_(0, places, gradient._values())
    square = squares.index_select(0, rows).lerp_(values.square().mean(1, keepdim=True), 1 - ROW_BETA)
    squares.index_copy_(0, rows, square)
    table.index_add_(0, rows, values.mul_(-rate * (square + 1e-30).rsqrt()))
