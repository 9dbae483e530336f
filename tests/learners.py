"""Tiny learners, and text for them."""

import random

import numpy as np
import torch
from conftest import documents
from typer.testing import CliRunner

from nightlab.cli import app
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.recipe import PRESETS
from nightlab.learner.store import Store

TINY = {
    **{"width": 32, "dense_width": 32, "expert_width": 16, "prelude": 1, "ngram_rows": 256, "max_depth": 3},
    **{"founders": 8, "resident": 4, "cached": 1, "max_experts": 12, "dwell": 256, "rate": 0.01, "warm_up": 5},
    **{"chunk": 256, "turn": 256, "context_start": 64, "context_end": 80, "check_every": 4096, "growth_every": 8192},
}
TINY_FLAGS = [f"--set={name}={value}" for name, value in TINY.items()]
CPU = torch.device("cpu")


def words(size, seed=0):
    return "\n".join(documents(size // 150 + 1, seed)).encode()[:size].decode(errors="ignore").encode().ljust(size)


def sums(size, seed=0):
    rng = random.Random(seed)
    pairs = [(rng.randrange(100), rng.randrange(100)) for _ in range(size // 6)]
    return "".join(f"{a} + {b} = {a + b}\n" for a, b in pairs).encode()[:size]


def symbols(text):
    return np.frombuffer(text, np.uint8).astype(np.int64)


def tiny(folder, dtype=torch.float32, seed=0, **changes):
    return Learner(first_state(PRESETS["small"].changed(**TINY | changes), "small", seed), Store(folder), CPU, dtype)


def teach(learner, steps, seed=0):
    size = learner.appetite
    texts = {"words": symbols(words(size * steps + 1, seed)), "sums": symbols(sums(size * steps + 1, seed))}
    for step in range(steps):
        subject = ("words", "sums")[step % 2]
        learner.learn(texts[subject][step * size :][: size + 1], subject)
    return learner


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def learner_command(*arguments):
    """In this process, which has torch loaded already. A LabError is raised."""
    done = CliRunner().invoke(app, ["learner", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done
