"""The fixed contract between train.py and nightlab. The referee runs every script against its own copy.

`python prepare.py` prepares the data and the tokenizer, and does not train.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

if __name__ == "__main__":
    from nightlab.cli import prepare_main

    prepare_main(Path(__file__).parent)  # exits

import torch

from nightlab.corpus import store
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.errors import reporting_errors
from nightlab.referee.player import Model, ModelPlayer, inputs_and_targets
from nightlab.referee.seeds import impose_seed
from nightlab.referee.session import RefereedSession, open_session
from nightlab.referee.weights import save_weights

with reporting_errors():
    _session = open_session(Path(__file__).parent)

MAX_SEQ_LEN = _session.rules.context
_budget = float(_session.rules.budget)
TIME_BUDGET = int(_budget) if _budget.is_integer() else _budget  # seconds
SEED = _session.rules.seed
DEVICE = torch.device(_session.rules.device)

if isinstance(_session, RefereedSession):
    impose_seed(SEED)


class Tokenizer(BytePairTokenizer):
    @classmethod
    def from_directory(cls) -> Self:
        return cls.load(Path(_session.rules.public))


def unigram_counts() -> torch.Tensor:
    """How often each token occurs in the training split, on the CPU."""
    return torch.from_numpy(store.unigram_counts(Path(_session.rules.public)))


def make_dataloader(
    tokenizer: Tokenizer, B: int, T: int, split: str
) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """Endless (inputs, targets, epoch). Drawing more than the warm-up allowance starts the clock."""
    for batch, epoch in _session.batches(int(B), int(T), split):
        yield *inputs_and_targets(batch, DEVICE), epoch


def start_clock() -> None:
    """Says that start-up and compilation are over."""
    _synchronize()
    _session.start_clock()


def elapsed() -> float:
    """Seconds since the clock started."""
    return _session.elapsed()


def log_loss(loss: float) -> None:
    """Adds a point to the training curve that is kept with the run. It has no part in the score."""
    if 0 <= loss < 1e6:
        _session.tell("curve", loss=float(loss))


def evaluate_bpb(model: Model, tokenizer: Tokenizer, batch_size: int) -> float:
    """Stops the clock and returns bits per byte on the validation split. `model(inputs)` gives logits.

    If it is a torch.nn.Module and the run is kept, its state_dict is saved for `nightlab sample`.
    """
    _synchronize()
    if isinstance(model, torch.nn.Module):
        model.eval()
    gpu_memory_mb = torch.cuda.max_memory_allocated() / 2**20 if DEVICE.type == "cuda" else 0.0
    player = ModelPlayer(model, tokenizer.get_vocab_size(), DEVICE)
    save = partial(save_weights, model, (int(batch_size), MAX_SEQ_LEN), DEVICE)
    return _session.score(player, int(batch_size), gpu_memory_mb, save)


def _synchronize() -> None:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
