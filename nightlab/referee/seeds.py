"""Makes the referee's seed the only one. Lives in the run's process."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

SEEDERS = [
    (torch, "manual_seed"),
    (torch.random, "manual_seed"),
    (torch.cuda, "manual_seed"),
    (torch.cuda, "manual_seed_all"),
    (np.random, "seed"),
    (random, "seed"),
]


def impose_seed(seed: int) -> None:
    """A script may still seed, as autoresearch's does. Its values only name streams, in the order that they come."""
    streams: dict[str, int] = {}

    def imposing(seeder: Callable[[int], object]) -> Callable[..., object]:
        def seed_instead(*asked: Any, **named: Any) -> object:
            name = str([*asked, *named.values(), None][0])
            chosen = streams.setdefault(name, (seed + 1_000_003 * len(set(streams.values()))) % 2**32)
            streams[str(chosen)] = chosen  # one seeder calls another
            return seeder(chosen)

        return seed_instead

    for module, name in SEEDERS:
        getattr(module, name)(seed)
    for module, name in SEEDERS:
        setattr(module, name, imposing(getattr(module, name)))
