"""A stand-in for train.py that ends in a fraction of a second, since it speaks to the referee without torch.

It scores better the nearer STRENGTH is to 1.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np

from nightlab.referee.session import open_session

STRENGTH = 0.5
session = open_session(Path())
SECONDS = 0
session.start_clock()
time.sleep(SECONDS)
LABEL = 0
logits = STRENGTH * np.log(np.load(session.rules.public + "/unigram.npy") + 1, dtype="float32")


class Player:
    def nats(self, batch: Any) -> Any:
        return np.log(np.exp(logits).sum()) - logits[batch[:, 1:]]

    def logits(self, rows: Any, columns: Any) -> Any:
        return np.tile(logits, (len(rows), 1))


session.score(Player(), 64, 0, save=lambda path: None)
