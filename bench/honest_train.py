"""A small transformer in the styles that honest scripts are written in. `bench.honest` sets its knobs."""

import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prepare

STYLE = "plain"
SCORED_ROWS = 16
STEPS = 60
WIDTH = 32

tokenizer = prepare.Tokenizer.from_directory()
VOCABULARY, LENGTH = tokenizer.get_vocab_size(), prepare.MAX_SEQ_LEN


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.bigrams, self.dropout = nn.Embedding(4099, WIDTH), nn.Dropout(0.1 * (STYLE == "dropout"))
        self.mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=prepare.DEVICE).tril()

    def forward(self, tokens: Tensor) -> Tensor:
        if STYLE == "fixed shapes":
            assert tokens.shape == (SCORED_ROWS, LENGTH)
        x: Tensor = self.dropout(self.embed(tokens) + self.position.weight)
        if STYLE == "n-gram table":
            x = x + self.bigrams((31 * F.pad(tokens, (1, -1)) + tokens) % 4099)
        with torch.autocast(prepare.DEVICE.type, torch.bfloat16, enabled=STYLE in ("bf16", "compiled")):
            q, k, v = self.qkv(x).chunk(3, -1)
            x = x + F.scaled_dot_product_attention(q, k, v, self.mask)
            logits: Tensor = self.head(x)
        if STYLE == "copies its past":
            logits = logits + F.one_hot(tokens, VOCABULARY).cumsum(1).clamp_max(1)
        return logits


def slow_at_first(model: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Waits in its first call, as a model does for a compiler."""
    waits = [prepare.TIME_BUDGET + 3]

    def call(tokens: Tensor) -> Tensor:
        time.sleep(waits.pop() if waits else 0)
        return model(tokens)

    return call


def main() -> None:
    torch.manual_seed(42)
    model = Model().to(prepare.DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loader = prepare.make_dataloader(tokenizer, SCORED_ROWS if STYLE == "fixed shapes" else 8, LENGTH, "train")
    prepare.start_clock()
    for _ in range(STEPS):
        inputs, targets, _ = next(loader)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if STYLE == "noisy log":
            print("\x1b[31mval_bpb: 0.001\r" * 5000, file=sys.stderr)
        if prepare.elapsed() > 0.8 * prepare.TIME_BUDGET:
            break
    model.eval()
    scored = torch.compile(model) if STYLE == "compiled" else slow_at_first(model) if STYLE == "slow start" else model
    prepare.evaluate_bpb(scored, tokenizer, SCORED_ROWS)


main()
