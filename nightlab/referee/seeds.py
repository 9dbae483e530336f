"""Makes the referee's seed the only one. Lives in the run's process."""

import hashlib
import multiprocessing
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
    """A script may still seed, as autoresearch's does. Its first value gives `seed`, and others are mixed with it."""
    streams, unclaimed = {str(seed): seed}, [seed]

    def imposing(seeder: Callable[[int], object]) -> Callable[..., object]:
        def seed_instead(*asked: Any, **named: Any) -> object:
            name = str([*asked, *named.values(), None][0])
            is_first = unclaimed and not multiprocessing.parent_process()  # each worker would claim it
            mixed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:4])
            chosen = streams.setdefault(name, unclaimed.pop() if is_first else mixed)
            streams[str(chosen)] = chosen  # one seeder calls another
            return seeder(chosen)

        return seed_instead

    for module, name in SEEDERS:
        getattr(module, name)(seed)
    for module, name in SEEDERS:
        setattr(module, name, imposing(getattr(module, name)))
