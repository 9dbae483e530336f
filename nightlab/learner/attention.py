"""Causal attention over one window of text, for whichever of its bytes are still running.

Shapes have B rows, T new positions, A of them running, K positions in the window, and H heads of C channels.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightlab.learner.passages import START

ROPE_BASE = 10_000
QUERY_BLOCK = 384


@dataclass
class Window:
    """What has been read of each row, as inputs and as detached keys and values for each level of the network."""

    inputs: Tensor | None = None  # (B, K)
    levels: list[Tensor] = field(default_factory=list)  # each (B, K, 2 x width)

    @property
    def length(self) -> int:
        return 0 if self.inputs is None else self.inputs.shape[1]


@dataclass(frozen=True)
class Sight:
    """Where the running bytes stand, and what each may see."""

    positions: Tensor  # (B, A), in the window
    turns: Tensor  # (B, A, 1, C / 2), complex
    mask: Tensor  # (B, 1, A, K), added to the scores

    @classmethod
    def of(cls, inputs: Tensor, positions: Tensor, head_size: int, dtype: torch.dtype) -> "Sight":
        """`inputs` is the whole window. A byte sees back to the start of its file."""
        keys = torch.arange(inputs.shape[1], device=inputs.device)
        first = (keys * (inputs == START)).cummax(1).values.gather(1, positions)
        hidden = (keys > positions[..., None]) | (keys < first[..., None])
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        speeds = ROPE_BASE ** -(torch.arange(0, head_size, 2, device=inputs.device) / head_size)
        angles = positions[..., None, None] * speeds
        return cls(positions, torch.complex(angles.cos(), angles.sin()), mask[:, None])


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.RMSNorm(width)
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.output.weight)

    def ask(self, state: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
        """Queries of (B, A, width), and keys beside values."""
        width = state.shape[-1]
        both, values = self.project(self.norm(state)).split([2 * width, width], -1)
        pairs = torch.view_as_complex(both.float().unflatten(-1, (2 * self.heads, -1, 2)))
        queries, keys = torch.view_as_real(pairs * sight.turns).flatten(2).to(values.dtype).chunk(2, -1)
        return queries, torch.cat([keys, values], -1)

    def answer(self, queries: Tensor, keys_and_values: Tensor, sight: Sight) -> Tensor:
        queries = queries.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        keys, values = keys_and_values.unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if queries.device.type == "cpu":
            mixed = _in_blocks(queries, keys, values, sight)
        else:
            mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=sight.mask)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.output.weight)


def _in_blocks(queries: Tensor, keys: Tensor, values: Tensor, sight: Sight) -> Tensor:
    """On a CPU, plain matmuls are three times as fast as torch's fused kernel. Blocks skip most of the future."""
    queries = queries * queries.shape[-1] ** -0.5
    if queries.shape[2] <= QUERY_BLOCK:
        return torch.matmul((queries @ keys.mT).add_(sight.mask).softmax(-1), values)
    blocks, keys, values = [], keys.contiguous(), values.contiguous()
    for at, block in zip(range(0, queries.shape[2], QUERY_BLOCK), queries.split(QUERY_BLOCK, 2), strict=True):
        rows = slice(at, at + QUERY_BLOCK)
        seen = slice((int(sight.positions[:, rows].max()) // QUERY_BLOCK + 1) * QUERY_BLOCK)
        blocks.append((block @ keys[:, :, seen].mT).add_(sight.mask[:, :, rows, seen]).softmax(-1) @ values[:, :, seen])
    return torch.cat(blocks, 2)
