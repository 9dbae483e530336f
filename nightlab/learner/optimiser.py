"""AdamW over the trunk, the routers, and those experts that had work in this chunk."""

import math
from typing import Any

import torch
from torch import Tensor

from nightlab.learner.network import Network
from nightlab.learner.pool import Pool

BETAS, CLIP = (0.9, 0.95), 1.0
Trained = tuple[Tensor, Tensor, Tensor, Tensor, int]  # value, gradient, two moments, and the number of this update


class Optimiser:
    def __init__(self, network: Network, pool: Pool) -> None:
        self._pool, self._trunk = pool, {name: each for name, each in network.named_parameters() if each.numel()}
        self.moments = {name: each.new_zeros(2, *each.shape) for name, each in self._trunk.items()}

    def step(self, rate: float, trunk_rate: float) -> None:
        """Uses up the gradients. If any is not finite, nothing changes."""
        pool, slots, state = self._pool, self._pool.slots, self._pool.state
        busy = {id: slot for id, slot in sorted(pool.slot_of.items()) if slot in slots.touched}
        experts = [
            _trained(slots.experts[slot, 0], slots.gradients[slot], slots.experts[slot, 1:], pool.record(id).updates)
            for id, slot in busy.items()
        ]
        trunk = [_trained(each, each.grad, self.moments[name], state.updates) for name, each in self._trunk.items()]
        routers = [_trained(pool.routers, pool.routers.grad, pool.router_state[1:], state.updates)]
        slots.touched.clear()
        for parameter in (*self._trunk.values(), pool.routers):
            parameter.grad = None
        gradients = [each[1].flatten() for each in (*experts, *trunk, *routers)]
        norm = float(torch.stack([each @ each for each in gradients]).sum().sqrt())
        if not math.isfinite(norm):
            return
        excess, decay = max(1, norm / CLIP), state.recipe.weight_decay
        _adamw(experts, rate, decay, excess)
        _adamw([each for each in trunk if each[0].ndim > 1], trunk_rate, decay, excess)
        _adamw([each for each in trunk if each[0].ndim == 1] + routers, trunk_rate, 0, excess)
        state.updates += 1
        for id in busy:
            pool.record(id).updates += 1
            pool.mark_changed(id)


def _trained(value: Tensor, gradient: Tensor | None, moments: Tensor, updates: int) -> Trained:
    assert gradient is not None
    return value.detach(), gradient, moments[0], moments[1], updates + 1


def _adamw(group: list[Trained], rate: float, decay: float, excess: float) -> None:
    """torch.optim keeps state by parameter, and here it belongs to whichever expert is in the slot."""
    values, gradients, means, squares, counts = (list(each) for each in zip(*group, strict=True))
    steps = list(values[0].new_tensor(counts))
    settings: dict[str, Any] = {"lr": rate, "beta1": BETAS[0], "beta2": BETAS[1], "weight_decay": decay, "eps": 1e-8}
    settings |= {"amsgrad": False, "maximize": False, "grad_scale": values[0].new_tensor(excess)}
    torch._fused_adamw_(values, gradients, means, squares, [], steps, **settings)
