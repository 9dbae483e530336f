"""The experiment: a small GPT, its optimiser and its loop, for CPU, CUDA and MPS. Run it with `python train.py`.

Shapes are written with B rows, T positions, D channels of the residual stream, and H heads of C channels."""

import ctypes
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prepare
from prepare import DEVICE, MAX_SEQ_LEN, TIME_BUDGET

Value = TypeVar("Value")


def by_device(cpu: Value, cuda: Value) -> Value:
    return cuda if DEVICE.type == "cuda" else cpu


@dataclass(frozen=True)
class Knobs:
    # Sizes, for 300 s on two cores or on an 80 GB card. Changing one costs a recompilation.
    depth: int = by_device(cpu=4, cuda=8)  # the one dial: the width and the heads follow from it
    width_per_layer: int = by_device(cpu=32, cuda=96)
    head_size: int = by_device(cpu=64, cuda=128)
    mlp_ratio: int = by_device(cpu=3, cuda=4)
    window_pattern: str = "SSSL"  # short and long windows, repeated; the last layer is always long
    long_window: int = by_device(cpu=128, cuda=2048)  # training rows are cut to a divisor of the context
    short_window: int = by_device(cpu=64, cuda=384)
    ngram_rows: int = 2**20  # in each hashed table; 0 for no bigrams and trigrams
    lookback: bool = True  # features of the row's own past: its longest repeat, and its rare tokens
    negatives: int = by_device(cpu=768, cuda=0)  # rivals of each target in training; 0 for all tokens
    step_tokens: int = by_device(cpu=4096, cuda=2**17)
    shrink: float = by_device(cpu=0.5, cuda=0.25)  # with less time, depth goes as its share to this power

    # Rates and schedule. These are free to change.
    matrix_lr: float = by_device(cpu=0.022, cuda=0.03)
    table_lr: float = by_device(cpu=0.025, cuda=0.04)  # at width 768; constant, so rows met late learn too
    head_lr: float = by_device(cpu=0.0025, cuda=0.004)  # at width 768
    scalar_lr: float = by_device(cpu=0.04, cuda=0.015)
    weight_decay: float = 0.1  # of the matrices; it falls to zero over the run
    head_decay: float = 0.02
    cooldown: float = 0.85  # the share of the run over which the rates fall
    final_lr: float = 0.02  # as a share of the first
    adam_beta1: float = by_device(cpu=0.95, cuda=0.8)
    adam_beta2: float = by_device(cpu=0.99, cuda=0.95)
    table_beta2: float = 0.999
    rope_base: float = by_device(cpu=10_000.0, cuda=200_000.0)
    max_epochs: float = 3.0  # a small corpus ends the run early: more passes only memorise it

    @property
    def width(self) -> int:
        return self.head_size * max(2, math.ceil(self.depth * self.width_per_layer / self.head_size))

    @property
    def row_length(self) -> int:
        return max(n for n in range(1, self.long_window + 1) if MAX_SEQ_LEN % n == 0)

    def window(self, layer: int) -> int:
        """How many earlier positions a layer sees: never more than it saw in training."""
        is_short = self.window_pattern[layer % len(self.window_pattern)] == "S" and layer < self.depth - 1
        return min(self.short_window if is_short else self.long_window, self.row_length - 1)


DTYPES = {True: torch.bfloat16, False: torch.float32}  # by whether the hardware has bf16
SOFTCAP = 15.0
GATE_CHANNELS, DISTANCE_BUCKETS = 32, 16
NGRAMS, MATCH_LENGTHS = (2, 3), (1, 2, 3, 5)
RARE = 1e-4  # the frequency below which a token says more about the topic than about the grammar
# Amsel et al., "The Polar Express" (2025): five quintic steps towards the nearest orthogonal matrix.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)

# ---------------------------------------------------------------------------------------- The device

# Each back end takes q, k and v of (B, T, H, C). A position sees itself and `window` earlier ones.
Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def visible(length: int, window: int, device: torch.device) -> Tensor:
    position = torch.arange(length, device=device)
    return (position <= position[:, None]) & (position >= position[:, None] - window)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """On a CPU's short rows, this compiles to something faster than torch's fused kernel."""
    scores = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).float() * q.shape[-1] ** -0.5
    weights = scores.where(visible(q.shape[1], window, q.device), -1e4).softmax(-1)
    return torch.matmul(weights.to(v.dtype), v.transpose(1, 2)).transpose(1, 2)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    mask = visible(q.shape[1], window, q.device) if window < q.shape[1] - 1 else None
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None).transpose(1, 2)


def load_flash_attention_3() -> Attention:
    from kernels import get_kernel

    flash = get_kernel("kernels-community/flash-attn3", version=1).flash_attn_func
    return lambda q, k, v, window: flash(q, k, v, causal=True, window_size=(window, 0))


def load_torch_flash() -> Attention:
    from torch.nn.attention.varlen import varlen_attn

    def torch_flash(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        rows, length = q.shape[:2]
        if window >= length - 1:  # without a window torch can use cuDNN, which is nearly twice as fast on Hopper
            return masked_attention(q, k, v, window)
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        packed: Any = varlen_attn(q, k, v, starts, starts, length, length, window_size=(window, 0))
        return torch.unflatten(packed, 0, (rows, length))

    return torch_flash


def flash_loaders(capability: int) -> list[Callable[[], Attention]]:
    """Best first. Both need Ampere (8), and FlashAttention 3 has no build after Hopper (9)."""
    return [load_flash_attention_3] * (capability in (8, 9)) + [load_torch_flash] * (capability >= 8)


def first_that_works(loaders: list[Callable[[], Attention]], head_size: int, compiled: Compiler) -> Attention:
    """Only a real call, compiled, forward and backward, shows that a kernel suits this card and this torch."""
    for load in loaders:
        try:
            attend = load()
            x = torch.randn(2, 128, 2, head_size, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
            (y := compiled(attend)(x, x, x, 16)).sum().backward()
            torch.testing.assert_close(y, masked_attention(x, x, x, 16), atol=0.1, rtol=0.1)
            print(f"attention: {load.__name__.removeprefix('load_')}")
            return attend
        except Exception as error:  # the Hub, the loader and the kernels share no narrower class
            print(f"attention: {load.__name__} failed: {str(error)[:200]}")
    return masked_attention


class Hardware(NamedTuple):
    dtype: torch.dtype
    attend: Attention
    compiled: Compiler
    memory: float = math.inf  # bytes on the card


def find_compiler() -> Compiler:
    try:
        torch.compile(torch.square)(torch.ones(64, device=DEVICE))
        return partial(torch.compile, dynamic=False)
    except Exception as error:
        print(f"Running uncompiled, which is slower. Is a C++ compiler missing? {str(error).splitlines()[0]}")
        return lambda function: function


def find_hardware(head_size: int) -> Hardware:
    if DEVICE.type == "cuda":
        card, compiled = torch.cuda.get_device_properties(DEVICE), find_compiler()
        attend = first_that_works(flash_loaders(card.major), head_size, compiled)
        return Hardware(DTYPES[card.major >= 8], attend, compiled, card.total_memory)
    if DEVICE.type == "mps":  # uncompiled: torch's Metal compiler is still a prototype
        return Hardware(DTYPES[torch.backends.mps.is_macos_or_newer(14, 0)], masked_attention, lambda each: each)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # keep freed memory, or each step faults it in anew
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        mallopt(-4, 0)  # M_MMAP_MAX
    return Hardware(DTYPES[torch.cpu._is_avx512_bf16_supported()], plain_attention, find_compiler())


def fit(knobs: Knobs, memory: float, budget: float, is_slow: bool = False) -> Knobs:
    """Scales the sizes down to a shorter run or a smaller card, whose speed goes about as its memory squared."""
    share = (min(1, budget / 300) * min(1, memory / 80e9) ** 2) ** knobs.shrink
    halvings = round(-math.log2(share))
    if is_slow and (k := knobs).shrink:  # a few cores without bf16 do far less in the time
        knobs = replace(k, depth=k.depth // 2, mlp_ratio=max(1, k.mlp_ratio - 1), negatives=k.negatives // 2)
    rows = max(1, max(knobs.step_tokens >> halvings, min(knobs.step_tokens, 4096)) // MAX_SEQ_LEN)
    knobs = replace(knobs, depth=max(1, round(knobs.depth * share)), step_tokens=rows * MAX_SEQ_LEN)
    most_rows = memory / 8 / (len(NGRAMS) * knobs.width * 4)
    return replace(knobs, ngram_rows=int(min(knobs.ngram_rows >> halvings, most_rows)))


def rows_per_pass(knobs: Knobs, memory: float, vocabulary: int) -> int:
    """The most rows that divide a step and fit in half of the memory. Beyond 2^16 tokens, more buy no speed."""
    bytes_per_token = knobs.width * (knobs.depth * (28 + 4 * knobs.mlp_ratio) + 100) + 8 * vocabulary
    most = min(2**16, memory / 2 / bytes_per_token) / MAX_SEQ_LEN
    rows = knobs.step_tokens // MAX_SEQ_LEN
    return max(each for each in range(1, rows + 1) if rows % each == 0 and (each <= most or each == 1))


# ----------------------------------------------------------------------------------------- The model


def norm(x: Tensor) -> Tensor:
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype))


def softcap(logits: Tensor) -> Tensor:
    """SOFTCAP * tanh(logits / SOFTCAP), through the sigmoid, which costs a CPU far less."""
    return 2 * SOFTCAP * (logits.float() * (2 / SOFTCAP)).sigmoid() - SOFTCAP


def to_logits(hidden: Tensor, head: Tensor, prior: Tensor) -> Tensor:
    return softcap(linear(hidden, head)) + prior


def norm_and_rotate(x: Tensor, rotation: Tensor) -> Tensor:
    (cos, sin), (a, b) = rotation, norm(x.float()).chunk(2, -1)
    return torch.cat([(a * cos + b * sin).to(x.dtype), (b * cos - a * sin).to(x.dtype)], -1)


def ngram_hashes(tokens: Tensor, longest: int) -> list[Tensor]:
    """Item n - 1 hashes the n tokens that end at each position."""
    hashes = [tokens + 1]
    for _ in range(longest - 1):
        hashes.append((F.pad(hashes[-1], (1, -1)) * 1_000_003 + hashes[0] * 40_503) % (2**31 - 1))
    return hashes


def longest_repeat(tokens: Tensor, hashes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The token that came next when this context last occurred in the row, and the kind of that match."""
    length, device = tokens.shape[1], tokens.device
    # A stable sort puts each n-gram right after its latest earlier occurrence.
    ordered, position = torch.stack([hashes[n - 1] for n in MATCH_LENGTHS]).int().sort(dim=-1, stable=True)
    rank = torch.arange(1, len(MATCH_LENGTHS) + 1, device=device)[:, None, None]
    found = F.pad((ordered[..., 1:] == ordered[..., :-1]) * (rank * length + position[..., :-1] + 1), (1, 0))
    best = torch.zeros_like(found).scatter(-1, position, found).amax(0)
    rank, follower = best // length, best % length
    distance = (torch.arange(length, device=device) - follower + 1).float().log2().long()
    return tokens.gather(1, follower) * (rank > 0), (rank * DISTANCE_BUCKETS + distance) * (rank > 0)


class Block(nn.Module):
    def __init__(self, knobs: Knobs, layer: int, attend: Attention) -> None:
        super().__init__()
        width, hidden = knobs.width, knobs.mlp_ratio * knobs.width
        self.attend, self.window, self.heads = attend, knobs.window(layer), width // knobs.head_size
        reading = (torch.empty(rows, width).uniform_(-1, 1) * math.sqrt(3 / width) for rows in [width] * 3 + [hidden])
        self.query, self.key, self.value, self.up = map(nn.Parameter, reading)
        # What writes to the residual stream starts at zero, so that a new block changes nothing.
        self.out, self.down = (nn.Parameter(torch.zeros(width, columns)) for columns in (width, hidden))
        self.out_gate = nn.Parameter(torch.zeros(self.heads, width))  # lets a head keep quiet
        has_value_embedding = (knobs.depth - layer) % 2 == 1
        self.gate = nn.Parameter(torch.zeros(self.heads, GATE_CHANNELS)) if has_value_embedding else None

    def forward(self, x: Tensor, value_embedding: Tensor | None, rotation: Tensor) -> Tensor:
        h = norm(x)
        q, k, v = linear(h, torch.cat([self.query, self.key, self.value])).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if self.gate is not None and value_embedding is not None:
            v = v + 2 * linear(h[..., :GATE_CHANNELS], self.gate).sigmoid()[..., None] * value_embedding.view_as(v)
        attended = self.attend(norm_and_rotate(q, rotation), norm_and_rotate(k, rotation), v, self.window)
        x = x + linear((2 * linear(h, self.out_gate).sigmoid()[..., None] * attended).flatten(2), self.out)
        return x + linear(linear(norm(x), self.up).relu().square(), self.down)


class Lookup(NamedTuple):
    """All that the network reads about a batch. Gradients are taken on `rows`, and never on the table."""

    ids: Tensor  # (section, B, T)
    rows: Tensor  # (section, B, T, D)
    repeated: Tensor  # (B, T): the token that would continue the longest repeat
    echoes: Tensor  # (2 or 0, B, T, D): the head's vectors for that token, and for the rare tokens so far


class GPT(nn.Module):
    def __init__(self, knobs: Knobs, hardware: Hardware, counts: Tensor) -> None:
        super().__init__()
        self.knobs, self.dtype, self.to_logits = knobs, hardware.dtype, hardware.compiled(to_logits)
        vocabulary, width, depth = len(counts), knobs.width, knobs.depth
        self.blocks = nn.ModuleList(Block(knobs, layer, hardware.attend) for layer in range(depth))
        self.head = nn.Parameter(torch.randn(vocabulary, width) * 0.001)
        self.prior = nn.Buffer(((counts + 1) / (counts + 1).sum()).log())

        # Every embedding is a section of one table, so one gather and one sparse update serve them all.
        self.token_sections = 1 + (depth + 1) // 2  # the input, then the value embeddings
        self.ngrams = NGRAMS if knobs.ngram_rows else ()
        sizes = [vocabulary] * self.token_sections + [knobs.ngram_rows] * len(self.ngrams)
        self.ngram_span = slice(vocabulary * self.token_sections, sum(sizes))
        if knobs.lookback:  # the repeated token, then a bias and a gain for each kind of match
            sizes += [vocabulary] + [(len(MATCH_LENGTHS) + 1) * DISTANCE_BUCKETS] * 2
        self.offsets = nn.Buffer(torch.tensor([0, *sizes[:-1]]).cumsum(0))
        self.table = nn.Buffer(torch.zeros(sum(sizes), width))
        self.table[:vocabulary].normal_(0, 0.3)
        self.table[vocabulary : vocabulary * self.token_sections].normal_(0, width**-0.5)

        self.residual_scale = nn.Parameter(torch.ones(depth))
        self.first_scale = nn.Parameter(torch.full((depth,), 0.1))
        hints = len(self.ngrams) + 3 * knobs.lookback  # each is added before every block and before the head
        self.hint_scale = nn.Parameter(torch.full((depth + 1, hints, width), 0.3))
        self.hint_gate = nn.Parameter(torch.zeros(hints, width))

        frequency = knobs.rope_base ** -(torch.arange(0, knobs.head_size, 2) / knobs.head_size)
        angle = torch.arange(MAX_SEQ_LEN)[:, None, None] * frequency
        self.rotation = nn.Buffer(torch.stack([angle.cos(), angle.sin()]))  # (2, T, 1, C / 2)

    @torch.no_grad()
    def look_up(self, tokens: Tensor) -> Lookup:
        hashes = ngram_hashes(tokens, max(*NGRAMS, *MATCH_LENGTHS))
        ids = [tokens] * self.token_sections + [hashes[n - 1] % self.knobs.ngram_rows for n in self.ngrams]
        repeated, echoes = tokens, self.head.new_zeros(0, *tokens.shape, self.knobs.width)
        if self.knobs.lookback:
            repeated, kind = longest_repeat(tokens, hashes)
            ids += [repeated, kind, kind]
            rarity = RARE / (RARE + self.prior.exp())
            topic = (self.head[tokens] * rarity[tokens, None]).cumsum(1)
            echoes = torch.stack([norm(self.head[repeated]), norm(topic)])
        stacked = torch.stack(ids) + self.offsets[:, None, None]
        return Lookup(stacked, self.table[stacked].to(self.dtype), repeated, echoes.to(self.dtype))

    def hidden(self, rows: Tensor, echoes: Tensor, length: int) -> Tensor:
        """What the head reads. Rows are first cut into pieces of `length`, which attend separately."""
        sections = [each.view(-1, length, self.knobs.width) for each in rows.unbind()]
        embedding, values, hints = sections[0], sections[1 : self.token_sections], sections[self.token_sections :]
        if self.knobs.lookback:
            repeated, match_bias, match_gain = hints[-3:]
            echo, topic = (each.view_as(embedding) for each in echoes.unbind())
            hints[-3:] = [repeated + match_bias, echo * match_gain, topic]

        x = first = norm(embedding)
        for layer, block in enumerate(self.blocks):
            hinted = sum(scale * hint for scale, hint in zip(self.hint_scale[layer], hints, strict=True))
            x = (self.residual_scale[layer] * x + self.first_scale[layer] * first + hinted).to(self.dtype)
            x = block(x, values.pop(0) if block.gate is not None else None, self.rotation[:, :length])
        gates = 2 * linear(norm(x), self.hint_gate).sigmoid()  # here the network says which hints it trusts
        hinted = sum(gates[..., i, None] * self.hint_scale[-1, i] * hint for i, hint in enumerate(hints))
        return norm((x + hinted).to(self.dtype))

    @torch.no_grad()
    def forward(self, tokens: Tensor) -> Any:
        """Logits, for scoring. That happens once, so only the head is worth compiling for it."""
        lookup = self.look_up(tokens)
        return self.to_logits(self.hidden(lookup.rows, lookup.echoes, tokens.shape[1]), self.head, self.prior)


# ------------------------------------------------------------------------------------------ The loss


def sampled_loss(hidden: Tensor, ids: Tensor, vectors: Tensor, prior: Tensor, bias: Tensor) -> Tensor:
    """A row of `ids` holds N targets, N repeated tokens (which the model would else overrate), then negatives."""
    n = hidden.shape[1]
    target, repeated, negatives = ids.tensor_split([n, 2 * n], 1)
    of_target, of_repeated, of_negatives = vectors.view(*ids.shape, -1).split([n, n, negatives.shape[1]], 1)
    target_logit = softcap((hidden.float() * of_target).sum(-1)) + prior[target]
    repeated_logit = softcap((hidden.float() * of_repeated).sum(-1)) + prior[repeated]
    rivals = softcap(hidden @ of_negatives.to(hidden.dtype).mT) + bias[negatives][:, None]
    column = negatives.int()[:, None]
    is_new = (column != target.int()[..., None]) & (column != repeated.int()[..., None])
    # The cap bounds every logit, so the sum needs no running maximum.
    total = target_logit.exp() + repeated_logit.exp() * (repeated != target) + rivals.exp().where(is_new, 0).sum(-1)
    return (total.log() - target_logit).mean()


def full_loss(hidden: Tensor, targets: Tensor, head: Tensor, prior: Tensor) -> Tensor:
    """Cross-entropy as two plain sums, which a compiler can fuse with the cap into one pass."""
    logits, is_target = to_logits(hidden, head, prior), torch.arange(len(head), device=DEVICE) == targets[..., None]
    return (logits.exp().sum(-1).log() - (logits * is_target).sum(-1)).mean()


class Loss:
    """A target's rivals are all tokens, or else a sample: half the commonest, half drawn from the rest."""

    def __init__(self, model: GPT, hardware: Hardware) -> None:
        self.model, self.half = model, model.knobs.negatives // 2 if model.knobs.negatives < len(model.head) else 0
        self.loss = hardware.compiled(sampled_loss if self.half else full_loss)
        self.common, self.rest = model.prior.argsort(descending=True).tensor_split([self.half])
        chance = (0.75 * model.prior[self.rest]).softmax(0)
        self.cumulative = chance.cumsum(0)[:-1]
        self.bias = model.prior.index_add(0, self.rest, -(chance * self.half).log())  # one drawn stands for many

    def __call__(self, hidden: Tensor, targets: Tensor, repeated: Tensor) -> Any:
        if not self.half:
            return self.loss(hidden, targets, self.model.head, self.model.prior)
        rows = len(targets)  # each has its own draw, one token from each of `half` equally likely strata
        spread = (torch.arange(self.half, device=DEVICE) + torch.rand(rows, self.half, device=DEVICE)) / self.half
        drawn = self.rest[torch.searchsorted(self.cumulative, spread)]
        ids = torch.cat([targets, repeated, self.common.expand(rows, -1), drawn], 1)
        vectors = self.model.head.index_select(0, ids.flatten())  # uncompiled: torch's own backward is faster
        return self.loss(hidden, ids, vectors, self.model.prior, self.bias)


# ------------------------------------------------------------------------------------- The optimiser
# Rates reach these steps as tensors, so that a new rate or schedule needs no new compilation.


def adamw_step(weight: Tensor, mean: Tensor, power: Tensor, rates: Tensor) -> None:
    (lr, beta1, beta2, decay, count), grad = rates.unbind(), cast(Tensor, weight.grad)
    mean.lerp_(grad, 1 - beta1)
    power.lerp_(grad.square(), 1 - beta2)
    direction = mean / (1 - beta1**count) / ((power / (1 - beta2**count)).sqrt() + 1e-10)
    weight.sub_(lr * (direction + decay * weight))


def muon_step(weights: list[Tensor], velocity: Tensor, power: Tensor, rates: Tensor, dtype: torch.dtype) -> None:
    """Moves matrices of one shape together, as a stack."""
    (lr, momentum, decay), (rows, columns) = rates.unbind(), weights[0].shape
    grad = torch.stack([cast(Tensor, weight.grad) for weight in weights])
    velocity.lerp_(grad, 1 - momentum)
    x = grad.lerp(velocity, momentum)  # Nesterov
    x = (x / (1.02 * x.norm(dim=(1, 2), keepdim=True) + 1e-6)).to(dtype)
    identity = torch.eye(min(rows, columns), device=x.device)
    for a, b, c in POLAR_EXPRESS:
        gram = x.mT @ x if rows > columns else x @ x.mT
        polynomial = (a * identity + b * gram.float() + c * (gram @ gram).float()).to(dtype)
        x = x @ polynomial if rows > columns else polynomial @ x

    # NorMuon: even out the lines along the longer side, and keep the update's overall size.
    energy = x.float().square().mean(2 if rows >= columns else 1, keepdim=True)
    gain = power.lerp_(energy, 0.05).clamp_min(1e-10).rsqrt()
    before, after = (each.sum((1, 2), keepdim=True) for each in (energy, energy * gain.square()))
    updates = x * gain * (before / after.clamp_min(1e-20)).sqrt()
    for weight, update in zip(weights, updates.unbind(), strict=True):
        cautious = weight * (update * weight >= 0)  # decay only where the update shrinks the weight too
        weight.sub_(lr * math.sqrt(max(1, rows / columns)) * (update + decay * cautious))


def add_rows(grad: Tensor, place: Tensor, row_grad: Tensor) -> None:
    grad.index_add_(0, place.flatten(), row_grad.flatten(0, 2).float())


def table_step(table: Tensor, power: Tensor, ids: Tensor, grad: Tensor, rates: Tensor) -> None:
    """Adam for distinct rows, without momentum and with one second moment a row: idle rows cost nothing."""
    lr, beta2, floor = rates.unbind()
    energy = power[ids].lerp(grad.square().mean(-1), 1 - beta2)
    power[ids] = energy
    table[ids] -= grad * (lr * (energy + floor**2).rsqrt())[:, None]


class MuonAdamW:
    """Muon for the blocks' matrices, AdamW for the head and the scalars, and sparse Adam for the table."""

    def __init__(self, model: GPT, hardware: Hardware) -> None:
        self.model, self.steps = model, 0
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in model.blocks.parameters():
            by_shape.setdefault(matrix.shape, []).append(matrix)
        self.muon = []
        for (rows, columns), group in by_shape.items():
            lines = (rows, 1) if rows >= columns else (1, columns)
            self.muon.append((group, torch.zeros(len(group), rows, columns), torch.zeros(len(group), *lines)))
        others = (weight for weight in model.parameters(recurse=False) if weight.numel())
        self.adam = [(weight, torch.zeros_like(weight), torch.zeros_like(weight)) for weight in others]
        self.table_power = torch.zeros(len(model.table))
        self.dense_step, self.table_step = hardware.compiled(self._dense_step), hardware.compiled(table_step)
        self.add_rows = by_device(cpu=add_rows, cuda=hardware.compiled(add_rows))  # on a CPU, torch's own is faster

    def _dense_step(self, head: Tensor, scalars: Tensor, matrices: Tensor) -> None:
        for weight, mean, power in self.adam:
            adamw_step(weight, mean, power, head if weight is self.model.head else scalars)
        for group, velocity, power in self.muon:
            muon_step(group, velocity, power, matrices, self.model.dtype)

    @torch.no_grad()
    def step(self, row_ids: list[Tensor], row_grads: list[Tensor], progress: float, pace: float) -> None:
        k, self.steps = self.model.knobs, self.steps + 1
        cooled = pace * (k.final_lr + (1 - k.final_lr) * min(1, (1 - progress) / k.cooldown))
        by_width, momentum = (k.width / 768) ** -0.5, 0.85 + 0.1 * min(1, self.steps / 300)
        head = [k.head_lr * by_width * cooled, k.adam_beta1, k.adam_beta2, k.head_decay, self.steps]
        scalars = [k.scalar_lr * cooled, 0.8, 0.95, 0, self.steps]
        matrices = [k.matrix_lr * cooled, momentum, k.weight_decay * (1 - progress)]
        # The floor keeps a token that was already well predicted from moving its rows by a full step.
        table = [k.table_lr * by_width * pace, k.table_beta2, 0.0015 / k.step_tokens]
        rates = torch.tensor(head + scalars + matrices + table).to(DEVICE, non_blocking=DEVICE.type == "cuda")
        self.dense_step(*rates[:-3].split([5, 5, 3]))
        self.model.zero_grad()

        ids, places = torch.stack(row_ids).unique(return_inverse=True)
        grad = self.model.table.new_zeros(len(ids), k.width)
        for each in (ids, grad):  # the number of distinct rows varies
            torch._dynamo.maybe_mark_dynamic(each, 0)
        for place, row_grad in zip(places, row_grads, strict=True):
            self.add_rows(grad, place, row_grad)
        self.table_step(self.model.table, self.table_power, ids, grad, rates[-3:])

    def reset(self) -> None:
        self.steps = 0
        for state in [self.table_power, *(each for _, *pair in (*self.adam, *self.muon) for each in pair)]:
            state.zero_()


# ------------------------------------------------------------------------------------------ Training


class Trainer:
    def __init__(self, knobs: Knobs, hardware: Hardware, counts: Tensor) -> None:
        with DEVICE:
            self.model = GPT(knobs, hardware, counts.to(DEVICE))
            self.optimizer, self.loss = MuonAdamW(self.model, hardware), Loss(self.model, hardware)
        self.look_up, self.hidden = hardware.compiled(self.model.look_up), hardware.compiled(self.model.hidden)

    def step(self, batches: list[tuple[Tensor, Tensor]], progress: float, pace: float = 1) -> float:
        row_ids, row_grads, total = [], [], torch.zeros((), device=DEVICE)
        for inputs, targets in batches:
            lookup = self.look_up(inputs)
            hidden = self.hidden(lookup.rows.requires_grad_(), lookup.echoes, self.model.knobs.row_length)
            loss = self.loss(hidden.view(*targets.shape, -1), targets, lookup.repeated) / len(batches)
            loss.backward()
            total += loss.detach()
            row_ids.append(lookup.ids)
            row_grads.append(lookup.rows.grad)
        self.optimizer.step(row_ids, row_grads, progress, pace)
        return total.item()


def utilisation(model: GPT, tokens_per_second: float) -> float:
    """The model's arithmetic as a share of this device's own peak, measured on a large matrix product."""
    k, size = model.knobs, by_device(cpu=1024, cuda=8192)
    matrix, seconds = torch.randn(size, size, dtype=model.dtype, device=DEVICE), []
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    weights = sum(each.numel() for each in model.blocks.parameters()) + model.head[: k.negatives or None].numel()
    attention = sum(2 * k.width * k.window(layer) for layer in range(k.depth))
    return 6 * (weights + attention) * tokens_per_second / (2 * size**3 / min(seconds))


def train(trainer: Trainer, loader: Iterator[tuple[Tensor, Tensor, int]], passes: int, corpus_tokens: int) -> int:
    """Runs until the budget is spent, and returns the number of steps."""
    model, knobs = trainer.model, trainer.model.knobs
    steps, progress, smooth_loss, shown, epochs_left, wiped = 0, 0.0, 0.0, 0.0, 0, 0.0
    while progress < 1:
        loss = trainer.step([next(loader)[:2] for _ in range(passes)], progress)
        if not loss < 2 * math.log(len(model.head)):  # twice as bad as guessing, or NaN
            sys.exit(f"\nFAIL: the loss is {loss:.4g} at step {steps}")
        steps, seconds, epochs = steps + 1, prepare.elapsed(), (steps + 1) * knobs.step_tokens / corpus_tokens
        progress = max(seconds / TIME_BUDGET, epochs / knobs.max_epochs)

        # An n-gram row learns its one example by heart, and a model that meets the example again comes to
        # trust such rows blindly. Wiping them whenever a whole number of epochs is left prevents that.
        if (left := int(epochs / progress - epochs)) < epochs_left:
            model.table[model.ngram_span].zero_()
            wiped = epochs
        epochs_left = min(left, epochs_left) if progress > 0.02 else left  # the first estimates are rough
        progress = progress if epochs_left else max(progress, epochs / (wiped + 1))  # end before any text returns

        smooth_loss += (loss - smooth_loss) / min(steps, 20)
        if progress - shown >= 0.005 or progress >= 1:
            shown, end = progress, "\r" if sys.stdout.isatty() and progress < 1 else "\n"
            print(f"{seconds:5.1f} s  step {steps}  epoch {epochs:.2f}  loss {smooth_loss:.4f} ", end=end, flush=True)
            prepare.log_loss(smooth_loss)
    if seconds < TIME_BUDGET:
        print(f"Stopped early: the corpus is small, and has been read {epochs:.2f} times (see max_epochs).")
    return steps


def main(knobs: Knobs) -> None:
    launched = time.perf_counter()
    torch.manual_seed(prepare.SEED)
    tokenizer, counts = prepare.Tokenizer.from_directory(), prepare.unigram_counts()
    hardware = find_hardware(knobs.head_size)
    is_slow = DEVICE.type == "cpu" and hardware.dtype == torch.float32 and torch.multiprocessing.cpu_count() < 6
    knobs = fit(knobs, hardware.memory, TIME_BUDGET, is_slow)
    rows = rows_per_pass(knobs, hardware.memory, len(counts))
    passes, scored_rows = knobs.step_tokens // (rows * MAX_SEQ_LEN), by_device(cpu=2, cuda=rows)
    print(f"fitted to the budget and device: {knobs.depth} x {knobs.width}, {knobs.step_tokens} tokens a step")
    trainer = Trainer(knobs, hardware, counts)

    # Compile on noise with every rate at zero, so that nothing is learned before the clock starts.
    noise = [torch.randint(len(counts), (size, MAX_SEQ_LEN), device=DEVICE) for size in (rows, rows, scored_rows)]
    trainer.step([(noise[0], noise[1])] * passes, progress=0, pace=0)
    trainer.optimizer.reset()
    trainer.model(noise[2])
    gc.freeze()  # or the collector would stall training to scan all that compiling left behind

    prepare.start_clock()
    steps = train(trainer, prepare.make_dataloader(tokenizer, rows, MAX_SEQ_LEN, "train"), passes, int(counts.sum()))
    seconds, tokens = prepare.elapsed(), steps * knobs.step_tokens
    summary = {
        "val_bpb": f"{prepare.evaluate_bpb(trainer.model, tokenizer, scored_rows):.6f}",
        "training_seconds": f"{seconds:.1f}",
        "total_seconds": f"{time.perf_counter() - launched:.1f}",
        "peak_vram_mb": f"{torch.cuda.max_memory_allocated() / 2**20 if DEVICE.type == 'cuda' else 0:.1f}",
        "mfu_percent": f"{100 * utilisation(trainer.model, tokens / seconds):.2f}",
        "total_tokens_M": f"{tokens / 1e6:.1f}",
        "num_steps": str(steps),
        "num_params_M": f"{sum(each.numel() for each in (trainer.model.table, *trainer.model.parameters())) / 1e6:.1f}",
        "depth": str(knobs.depth),
    }
    print("---", *(f"{name + ':':<18}{value}" for name, value in summary.items()), sep="\n")


if __name__ == "__main__":
    main(Knobs())
