import os
import random
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import settings as hypothesis_settings

from nightlab.referee.arena import open_arena
from nightlab.settings import load_settings

hypothesis_settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
NIGHTLAB = str(Path(sys.executable).with_name("nightlab"))
WORDS = "the a cat dog bird sees likes follows small red old and then slowly 猫 看见 🙂 naïve".split()  # noqa: SIM905


def documents(count, seed=0):
    """Text with something to learn: each word has two likely successors."""
    rng = random.Random(seed)

    def document():
        at, words = rng.randrange(len(WORDS)), []
        for _ in range(rng.randint(40, 120)):
            at = (3 * at + rng.choice([1, 1, 1, 2, 2, rng.randrange(len(WORDS))])) % (len(WORDS) - 1)
            words.append(WORDS[at])
        return " ".join(words) + "."

    return [document() for _ in range(count)]


def write_shards(folder, *shards):
    folder.mkdir(parents=True, exist_ok=True)
    for index, texts in enumerate(shards):
        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())})
        pyarrow.parquet.write_table(table, folder / f"shard_{index:05}.parquet")
    return folder


@pytest.fixture(scope="session", autouse=True)
def small_world(tmp_path_factory):
    """A small corpus, and no settings, git identity or device lock shared with the user."""
    base = tmp_path_factory.mktemp("world")
    (base / "tmp").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("NIGHTLAB_", "GIT_"))]:
            patch.delenv(name)
        world = {
            "NIGHTLAB_DATA": write_shards(base / "data", documents(3000), documents(100, seed=1)),
            "NIGHTLAB_CACHE": base / "cache",
            "NIGHTLAB_DEVICE": "cpu",
            "NIGHTLAB_CONTEXT": 64,
            "NIGHTLAB_VOCABULARY": 320,
            "NIGHTLAB_BUDGET": 2,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_SYSTEM": os.devnull,
            "TMPDIR": base / "tmp",
        }
        for name, value in world.items():
            patch.setenv(name, str(value))
        patch.setattr("tempfile.tempdir", None)
        yield


@pytest.fixture(scope="session")
def arena(small_world):
    return arena_with()


def arena_with(**flags):
    return open_arena(load_settings(Path(os.environ["TMPDIR"]), **flags))


def nightlab(*arguments, cwd=None, status=0):
    done = subprocess.run([NIGHTLAB, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    assert status == 1 or "nightlab/cli.py" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="session")
def train(small_world):
    """train.py as a module. Importing it opens a manual run, which must not keep the device from other tests."""
    before = dict(os.environ)
    import prepare
    import train

    prepare._session._turn.release()
    os.environ.clear()
    os.environ.update(before)
    return train


def attention_in_fp32(q, k, v, window):
    """One position at a time, straight from the definition."""
    import torch

    outputs = []
    for at in range(q.shape[1]):
        seen = slice(max(0, at - window), at + 1)
        scores = torch.einsum("bhc,bthc->bht", q[:, at].float(), k[:, seen].float()) / q.shape[-1] ** 0.5
        outputs.append(torch.einsum("bht,bthc->bhc", scores.softmax(-1), v[:, seen].float()))
    return torch.stack(outputs, 1)


def check_attention(attend, window, shape, dtype, device, tolerance):
    import torch

    torch.manual_seed(0)
    *qkv, upstream = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(4))
    results = []
    for function in (attend, attention_in_fp32):
        output = function(*qkv, window).float()
        results.append([output, *torch.autograd.grad(output, qkv, upstream.float())])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
