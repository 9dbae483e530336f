"""Text from the learner, a byte at a time, through the same forward path as reading."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from nightlab.errors import LabError
from nightlab.learner.attention import Window
from nightlab.learner.learner import Learner
from nightlab.learner.passages import START
from nightlab.learner.reader import Reader

GUARD, GUARD_DECAY = 2.5, 0.88


@dataclass(frozen=True)
class Written:
    byte: int
    text: str  # the character that this byte completes, if it does
    experts: list[list[int]]  # the ids of those chosen, for each pass that it took


def write(learner: Learner, prompt: bytes, temperature: float, is_guarded: bool, seed: int) -> Iterator[Written]:
    """Endless. The guard lowers each byte's logit by a trace of its recent use."""
    reader, context, ids = Reader(learner), learner.state.context, list(learner.pool.row_of)
    dice, trace = torch.Generator().manual_seed(seed), torch.zeros(256, dtype=torch.double)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    window, seen = Window(), [START, *prompt][-(3 * context // 4) :]
    unread = seen
    while True:
        if window.length + len(unread) > context:  # a new window starts from the end of the full one
            window, unread = Window(), (seen := seen[-(context // 2) :])
        inputs = torch.tensor([unread], device=learner.device)
        for part in [inputs[:, :-1], inputs[:, -1:]] if len(unread) > 1 else [inputs]:
            predicted, visits = reader.predict(part, window)
        logits = predicted[0, -1].cpu().double() - is_guarded * GUARD * trace
        if not logits.isfinite().all():
            raise LabError("These weights give no usable prediction: they have diverged, or are damaged.")
        chances = ((logits - logits.max()) / max(temperature, 1e-9)).softmax(0)
        byte = int(torch.multinomial(chances, 1, generator=dice) if temperature else logits.argmax())
        trace = GUARD_DECAY * trace
        trace[byte] += 1 - GUARD_DECAY
        seen, unread = [*seen, byte], [byte]
        yield Written(
            byte, decoder.decode(bytes(unread)), [[ids[row] for row in each.experts[0].tolist()] for each in visits]
        )
