import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.referee.exam import Exam
from nightlab.referee.outcome import Foul
from nightlab.referee.player import ModelPlayer
from nightlab.referee.scoring import score

# Bytes, then "ab", then the first half of an emoji; with the special tokens, 262 in all.
TOKENIZER = BytePairTokenizer([bytes([byte]) for byte in range(256)] + [b"ab", b"\xf0\x9f"])


def scored(model, exam, batch_size=8):
    return score(ModelPlayer(model, len(exam.token_bytes), torch.device("cpu")), exam, batch_size)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 64])
@pytest.mark.parametrize("context", [2, 5, 16])
def test_bits_per_byte_worked_out_by_hand(batch_size, context):
    # "ab🙂" is 6 bytes in 4 tokens, and "中文ab" is 8 bytes in 7. The two BOS tokens are not scored.
    tokens = np.concatenate(TOKENIZER.encode(["ab🙂", "中文ab"], prepend=258)).astype(np.uint16)
    exam = Exam(tokens, TOKENIZER.token_bytes(), np.ones(262, np.int64), context)
    uniform = scored(lambda x: torch.zeros(*x.shape, 262), exam, batch_size)
    assert uniform.bytes == 14
    assert uniform.bpb == pytest.approx(11 * math.log2(262) / 14, rel=1e-6)

    # Half of the probability on "ab" makes it cost 1 bit, and each of the other nine log2(2 x 261).
    logits = torch.zeros(262).index_fill(0, torch.tensor(256), math.log(261))
    favouring = scored(lambda x: logits.expand(*x.shape, -1), exam, batch_size)
    assert favouring.bpb == pytest.approx((2 + 9 * math.log2(522)) / 14, rel=1e-6)


@pytest.fixture(scope="module")
def exam(arena):
    return arena.exam()


@pytest.fixture(scope="module")
def bigram(exam):
    size = len(exam.token_bytes)
    counts = np.full((size, size), 0.01, np.float32)
    np.add.at(counts, (exam.tokens[:-1], exam.tokens[1:]), 1)
    return torch.from_numpy(counts).log().log_softmax(-1)


def hot(x, bigram):
    return F.one_hot(x, len(bigram)).float()


def upcoming(x, bigram):
    return hot(x.roll(-1, 1), bigram)


def in_blocks(x, bigram):
    return hot(x, bigram).unflatten(1, (-1, 4)).mean(2).repeat_interleave(4, 1)


LEAKS = {
    "next token": lambda x, b: b[x] + 5 * upcoming(x, b),
    "faintly": lambda x, b: b[x] + 0.1 * upcoming(x, b),
    "at one position in 16": lambda x, b: b[x] + 9 * upcoming(x, b) * (torch.arange(64) % 16 == 3)[:, None],
    "pooled over the row": lambda x, b: b[x] + 10 * hot(x, b).mean(1, keepdim=True),
    "pooled over blocks": lambda x, b: b[x] + 4 * in_blocks(x, b),
    "normalised over the row": lambda x, b: b[x] - b[x].mean(1, keepdim=True),
    "through another row": lambda x, b: b[x] + 3 * hot(x[:, :1], b).roll(1, 0),
    "only without gradients": lambda x, b: b[x] + 5 * upcoming(x, b) * (not torch.is_grad_enabled()),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_model_that_sees_the_future_is_refused(exam, bigram, leak):
    with pytest.raises(Foul, match="depend on later tokens"):
        scored(lambda x: LEAKS[leak](x, bigram), exam)


def test_a_model_that_learns_while_it_is_scored_is_refused(exam, bigram):
    counts = torch.ones_like(bigram)

    def model(x):
        logits = counts.log()[x]
        counts.index_put_((x[:, :-1], x[:, 1:]), torch.tensor(1.0), accumulate=True)
        return logits

    with pytest.raises(Foul, match="must not learn"):
        scored(model, exam)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x, b: b[x] * math.nan, "NaN"),
        (lambda x, b: b[x][..., :-1], "must return logits of shape"),
        (lambda x, b: (b[x], 0.1), "returned tuple"),
    ],
)
def test_broken_logits_are_refused(exam, bigram, model, message):
    with pytest.raises(Foul, match=message):
        scored(lambda x: model(x, bigram), exam)


HONEST = {
    "bigram": lambda x, b: b[x],
    "bf16": lambda x, b: b[x].bfloat16(),
    "copies its own past": lambda x, b: b[x] + hot(x, b).cumsum(1).clamp_max(1),
    "bf16 that rounds differently each time": lambda x, b: (b[x] + 1e-3 * torch.randn_like(b[x])).bfloat16(),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_models_are_never_refused_and_batch_size_changes_nothing(exam, bigram, name):
    scores = [scored(lambda x: HONEST[name](x, bigram), exam, size).bpb for size in (1, 5, 16, 33, 100) * 5]
    assert max(scores) - min(scores) < (1e-3 if "each time" in name else 1e-9)
