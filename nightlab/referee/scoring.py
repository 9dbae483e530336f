"""Bits per byte, for refereed and manual runs alike."""

import math
import time
from dataclasses import dataclass

import numpy as np

from nightlab.corpus.store import Tokens
from nightlab.referee.exam import Exam, Floats, Player
from nightlab.referee.outcome import Foul
from nightlab.referee.probes import check_causal, check_unchanged, probe

SPOT_CHECKS = 512
MAX_BATCH_TOKENS = 2**22


@dataclass(frozen=True)
class Score:
    bpb: float
    bytes: int
    probe_seconds: float


def score(player: Player, exam: Exam, batch_size: int) -> Score:
    if not 1 <= batch_size <= MAX_BATCH_TOKENS // exam.context:
        raise Foul(f"evaluate_bpb takes a batch size from 1 to {MAX_BATCH_TOKENS // exam.context}.")
    rng = np.random.default_rng()  # unseeded: a run must not foresee what is checked
    batches = exam.batches(batch_size, rng)
    checks = max(8, SPOT_CHECKS // len(batches))

    def checked_nats(batch: Tokens) -> Floats:
        rows, columns = np.nonzero(exam.bytes_of_targets(batch))
        chosen = rng.integers(len(rows), size=checks) if len(rows) else rows
        return exam.ask(player, batch, rows[chosen], columns[chosen])[0]

    nats = np.stack([checked_nats(batch) for batch in batches])
    began = time.monotonic()
    shifts = probe(player, exam, batches, nats, rng)
    check_unchanged(nats[0], checked_nats(batches[0]))  # first, as a changing model upsets the probes too
    check_causal(shifts)
    total_bytes = int(exam.bytes_of_targets(batches).sum())
    return Score(float(nats.sum()) / (math.log(2) * total_bytes), total_bytes, time.monotonic() - began)
