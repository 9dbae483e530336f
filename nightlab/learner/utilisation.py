"""How much of the device's arithmetic the learner puts to use."""

import time

import torch

from nightlab.learner.learner import Learner


def matmul_rate(learner: Learner) -> float:
    """FLOPs a second: the best of several large products, at the precision that it computes in."""
    size, seconds = 8192 if learner.device.type == "cuda" else 2048, []
    matrix = torch.randn(size, size, dtype=learner.pool.dtype, device=learner.device)
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def utilisation(learner: Learner, bytes_per_second: float, depth: float) -> float:
    """Counts no work on halted bytes, on spare rows or on the future."""
    state = learner.state
    return bytes_per_second * state.recipe.training_flops(depth, seen=state.context / 2) / matmul_rate(learner)
