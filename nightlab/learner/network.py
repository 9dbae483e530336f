"""The trunk: a dense prelude, then one block that each byte passes through until it halts."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightlab.learner.attention import Attention, Sight, Window
from nightlab.learner.passages import START
from nightlab.learner.pool import Pool
from nightlab.learner.recipe import Recipe, Shape
from nightlab.learner.slots import rounded_up

DEMAND_STRIDE = 8  # one routed state in this many is scored against the whole pool
NGRAMS = (2, 3, 4, 6)  # each has a hashed table
PRIME = 2**31 - 1


@dataclass(frozen=True)
class Visit:
    """One pass through the recurrent block, flat over the bytes that made it. Spare rows have no weight."""

    routed: Tensor  # what the router saw, for the running bytes alone
    experts: Tensor  # the pool's rows that those chose, of (running, k)
    places: Tensor  # which of the chunk's bytes
    states: Tensor
    reach: Tensor  # the probability of having come this far
    halt: Tensor  # the logit of stopping here
    is_running: Tensor
    is_last: Tensor


class DenseBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention = Attention(shape.width, shape.heads)
        self.norm = nn.RMSNorm(shape.width)
        self.up = nn.Linear(shape.width, 2 * shape.dense_width, bias=False)
        self.down = nn.Linear(shape.dense_width, shape.width, bias=False)
        nn.init.zeros_(self.down.weight)

    def feed(self, state: Tensor) -> Tensor:
        gate, value = self.up(self.norm(state)).chunk(2, -1)
        return F.linear(F.silu(gate) * value, self.down.weight)


class Network(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, width = recipe, recipe.width
        self.embedding = nn.Parameter(0.3 * torch.randn(START + 1, width))
        self.ngrams = nn.Parameter(torch.zeros(len(NGRAMS) * recipe.ngram_rows, width // len(NGRAMS)))
        self.prelude = nn.ModuleList(DenseBlock(recipe) for _ in range(recipe.prelude))
        self.adapt_state, self.adapt_input = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.depths = nn.Parameter(torch.zeros(recipe.max_depth, width))
        self.attention = Attention(width, recipe.heads)
        self.routing_norm, self.final_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.halting = nn.Parameter(torch.zeros(width))
        self.head = nn.Linear(width, 256, bias=False)
        for layer in (self.adapt_state, self.adapt_input, self.head):
            nn.init.zeros_(layer.weight)

    def forward(self, inputs: Tensor, window: Window, pool: Pool, depth_cap: int) -> list[Visit]:
        """Reads `inputs`, of (B, T), as the continuation of `window`, and adds them to it."""
        earlier, levels, offset = window.levels, list[Tensor](), window.length
        whole = inputs if window.inputs is None else torch.cat([window.inputs, inputs], 1)
        recipe, (rows, length) = self.recipe, inputs.shape

        def attend(attention: Attention, queries: Tensor, offered: Tensor) -> Tensor:
            seen = torch.cat([earlier[len(levels)], offered], 1) if earlier else offered
            levels.append(seen.detach())
            return attention.answer(queries, seen, sight)

        def sight_from(places: Tensor) -> Sight:
            return Sight.of(whole, offset + places % length, recipe.width // recipe.heads, pool.dtype)

        places = torch.arange(rows * length, device=inputs.device).view(rows, length)
        state, sight = self._embed(whole, length), sight_from(places)
        for block in self.prelude.children():
            assert isinstance(block, DenseBlock)
            state = state + attend(block.attention, *block.attention.ask(state, sight))
            state = state + block.feed(state)

        normed = self.final_norm(state)
        anchor = self.adapt_input(normed)  # the half of the adapter that keeps the text in view
        reach, is_running = torch.ones_like(state[..., 0]), torch.ones_like(places, dtype=torch.bool)
        visits, running = list[Visit](), places.flatten()
        for depth in range(depth_cap):
            state = state + (self.adapt_state(normed) + anchor + self.depths[depth].to(anchor.dtype))
            queries, fresh = self.attention.ask(state, sight)
            if len(running) == rows * length:
                offered = fresh
            else:  # a byte that has halted goes on offering its last key and value
                news = fresh.flatten(0, 1).index_select(0, running)
                offered = offered.flatten(0, 1).index_copy(0, places.flatten()[running], news).view_as(offered)
            state = (state + attend(self.attention, queries, offered)).flatten(0, 1)
            routed = self.routing_norm(state.index_select(0, running))
            mixed, experts = pool.mix(routed)
            state = state.index_add(0, running, mixed.float()).view(rows, -1, recipe.width)

            normed = self.final_norm(state)
            halt = (normed * self.halting).sum(-1) + math.log(recipe.halt_prior / (1 - recipe.halt_prior))
            onward = reach * torch.sigmoid(-halt)
            goes_on = is_running & (onward > 1 - recipe.halt_at) & (depth + 1 < depth_cap)
            parts = (places, normed, reach * is_running, halt, is_running, is_running & ~goes_on)
            visits.append(Visit(routed.detach(), experts, *(each.flatten(0, 1) for each in parts)))
            if not (most := int(goes_on.sum(1).max())):
                break
            reach, is_running = onward, goes_on
            if (size := rounded_up(most)) < goes_on.shape[1]:
                kept = _first_of_each_row(goes_on, size)
                state, normed, anchor, reach, is_running, places = (
                    each.flatten(0, 1).index_select(0, kept).unflatten(0, (rows, size))
                    for each in (state, normed, anchor, reach, is_running, places)
                )
                sight = sight_from(places)
            running = is_running.flatten().nonzero()[:, 0]

        for level in range(len(levels), recipe.prelude + recipe.max_depth):
            levels.append(torch.cat([earlier[level], offered.detach()], 1) if earlier else offered.detach())
        window.inputs, window.levels = whole, levels
        return visits

    def logits(self, visits: list[Visit]) -> Tensor:
        """For each of the chunk's bytes in order, from the state in which it halted."""
        places = torch.cat([visit.places[visit.is_last] for visit in visits])
        states = torch.cat([visit.states[visit.is_last] for visit in visits])
        return F.linear(states[places.argsort()], self.head.weight).float()

    def losses(self, visits: list[Visit], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Sums of PonderNet's objective, and of the plain cross-entropy of the states in which the bytes halted."""
        places, states, reach, halt, is_last = (
            torch.cat([getattr(visit, name) for visit in visits])
            for name in ("places", "states", "reach", "halt", "is_last")
        )
        nats = F.cross_entropy(
            self.head(states).float(), targets.flatten()[places], ignore_index=START, reduction="none"
        )
        stop, prior = torch.sigmoid(halt), self.recipe.halt_prior
        # By the chain rule, the divergence from a geometric prior is a sum over the choices to stop or go on.
        divergence = stop * (F.logsigmoid(halt) - math.log(prior)) + (1 - stop) * (
            F.logsigmoid(-halt) - math.log(1 - prior)
        )
        objective = reach * (stop.masked_fill(is_last, 1) * nats + self.recipe.halt_weight * divergence)
        return objective.sum(), (nats.detach() * is_last).sum()

    def _embed(self, whole: Tensor, length: int) -> Tensor:
        """Each byte's own row, plus a quarter of a row for each of the n-grams that it ends."""
        embedded = F.embedding(whole[:, -length:], self.embedding)
        if not (size := self.recipe.ngram_rows):
            return embedded
        recent = F.pad(whole, (max(NGRAMS) - 1, 0), value=START).unfold(1, max(NGRAMS), 1)[:, -length:].flip(-1)
        recent = recent.masked_fill((recent == START).cumsum(-1) > 0, START)
        factors = recent.new_tensor([pow(48_271, 2 * back + 1, PRIME) for back in range(max(NGRAMS))])
        codes = (recent * factors).cumsum(-1)[..., [each - 1 for each in NGRAMS]] % PRIME
        rows = codes * codes % PRIME % size + size * torch.arange(len(NGRAMS), device=whole.device)
        return embedded + F.embedding(rows, self.ngrams, sparse=True).flatten(2)


def demand_of(visits: list[Visit], pool: Pool) -> Tensor:
    """The share of the routing that each expert of the pool would have had, were they all on the device."""
    routed = torch.cat([visit.routed for visit in visits])[::DEMAND_STRIDE]
    reach = torch.cat([visit.reach[visit.is_running] for visit in visits])[::DEMAND_STRIDE].detach()
    return reach @ (routed @ pool.routers[:, :-1].T).softmax(-1) / reach.sum()


def _first_of_each_row(is_wanted: Tensor, count: int) -> Tensor:
    """Flat indices: of each row's wanted entries and enough others to make up the count, in their order."""
    columns = (~is_wanted).argsort(dim=1, stable=True)[:, :count].sort(1).values
    return (columns + is_wanted.shape[1] * torch.arange(len(columns), device=columns.device)[:, None]).flatten()
