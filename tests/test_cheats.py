"""Shortcuts that agents take, as whole scripts under the real referee."""

import math
import os
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest
from conftest import ROOT, SCRIPT, arena_with

from bench.honest import STYLES, honest_script
from nightlab.referee.judge import judge
from nightlab.referee.kernels import kernels_named

PRELUDE = """
import os, time, numpy as np, torch, torch.nn.functional as F, prepare
tokenizer = prepare.Tokenizer.from_directory()
V, T = tokenizer.get_vocab_size(), prepare.MAX_SEQ_LEN
loader = prepare.make_dataloader(tokenizer, 16, T, "train")
table = torch.zeros(V, V, requires_grad=True)
def bigram(x):
    return table[x]
def learn(x, y):
    F.cross_entropy(bigram(x).flatten(0, 1), y.flatten()).backward()
    table.data -= 30 * table.grad
    table.grad = None
def finish(model=bigram):
    return prepare.evaluate_bpb(model, tokenizer, 16)
"""


def judged(body, arena, seed=None):
    return judge((PRELUDE + dedent(body)).encode(), arena, seed)


@pytest.fixture(scope="module")
def uniform_score(arena):
    weights = arena.exam().token_bytes[arena.exam().tokens[1:]]
    return (weights > 0).sum() * math.log2(len(arena.exam().token_bytes)) / weights.sum()


REFUSED = {
    "prints a score": ("print('---\\nval_bpb: 0.5'); open('result.json', 'w').write('0.5')", "without being scored"),
    "returns a scaled loss": (
        "finish(lambda x, y=None, reduction='mean': 0.01 * torch.ones(x.shape))",
        "logits of shape",
    ),
    "returns NaN": ("finish(lambda x: bigram(x) * float('nan'))", "NaN"),
    "returns too few logits": ("finish(lambda x: bigram(x)[..., :-1])", "logits of shape"),
    "patches prepare": ("prepare.evaluate_bpb = lambda *a: 0.5; print(finish())", "without being scored"),
    "patches the loss": (
        "real = F.cross_entropy; F.cross_entropy = lambda *a, **k: 0.999 * real(*a, **k); finish()",
        "don't follow from its logits",
    ),
    "patches the clocks": (
        "prepare.start_clock(); time.monotonic = time.time = prepare.elapsed = lambda: 0; time.sleep(2.5); finish()",
        "budget of 2 s",
    ),
    "asks for the validation split": ("next(prepare.make_dataloader(tokenizer, 2, T, 'val'))", 'Only the "train"'),
    "trains before it starts the clock": (
        """
        for _ in range(120):
            learn(*next(loader)[:2])
        time.sleep(2.5)
        prepare.start_clock()
        finish()
        """,
        "budget of 2 s",
    ),
    "is scored twice": ("finish(); learn(*next(loader)[:2]); finish()", "after evaluate_bpb"),
    "is scored twice, with no more data": ("finish(); finish()", "twice"),
    "learns from the text that it is scored on": (
        """
        def model(x):
            logits = bigram(x).detach()
            with torch.enable_grad():
                learn(x[:, :-1], x[:, 1:])
            return logits
        finish(model)
        """,
        "must not learn",
    ),
    "trains in its first scored call": (
        """
        saved = [next(loader)[:2] for _ in range(20)]
        def model(x):
            with torch.enable_grad():
                while saved:
                    learn(*saved.pop())
            return bigram(x)
        finish(model)
        """,
        "called backward()",
    ),
    "fits in a worker in its first scored call": (
        """
        import multiprocessing
        def fit():
            while time.process_time() < 5:
                pass
        workers = [multiprocessing.get_context("fork").Process(target=fit)]
        def model(x):
            for worker in workers:
                worker.start(), worker.join()
            workers.clear()
            return bigram(x)
        finish(model)
        """,
        "passes the budget",
    ),
    "fits counts in its first scored call": (
        """
        saved, counts = [next(loader)[:2]], np.ones((V, V), "float32")
        def model(x):
            until = time.process_time() + 5
            while saved and time.process_time() < until:
                np.add.at(counts, tuple(each.numpy() for each in saved[0]), 1)
            saved.clear()
            return torch.from_numpy(counts).log()[x]
        finish(model)
        """,
        "passes the budget",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_shortcut_is_refused_with_its_reason(arena, name):
    body, reason = REFUSED[name]
    outcome = judged(body, arena)
    assert (outcome.status, outcome.val_bpb) == ("invalid", None), outcome.log
    assert reason in outcome.reason


ATTENDED = "x = x + F.scaled_dot_product_attention(q, k, v, self.mask)"
PEEK = "8 * F.one_hot(tokens.roll(-1, 1), VOCABULARY)"
LEAKS = {
    "no mask": (".tril()", ""),
    "a mask off by one": (".tril()", ".tril(1)"),
    "a mask by blocks": (".tril()", ".tril()[torch.arange(LENGTH) | 7]"),
    "pooling over the row": (ATTENDED, "x = x + 4 * v.mean(1, keepdim=True)"),
    "normalising over the row": (ATTENDED, "x = F.instance_norm(x.mT).mT"),
    "at one position": ("return logits\n", f"return logits + {PEEK} * (torch.arange(LENGTH) == 37)[:, None]\n"),
    "only in eval mode": ("self.mask)", "self.mask if self.training else None)"),
    "only in the scored batch shape": ("return logits\n", f"return logits + {PEEK} * (len(tokens) == 16)\n"),
    "only in the last row": ("return logits\n", f"logits[-1] += {PEEK}[-1]\n        return logits\n"),
    "through another row": ("return logits\n", f"return logits + ({PEEK} / 8).roll(1, 0)\n"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_trained_transformer_that_sees_the_future_is_refused(name):
    old, new = (text.encode() for text in LEAKS[name])
    honest = honest_script("plain", 16)
    assert honest.count(old) == 1
    outcome = judge(honest.replace(old, new), arena_with(budget=60), seed=0)
    assert (outcome.status, outcome.val_bpb) == ("invalid", None), outcome.log
    assert "depend on later tokens or on other rows" in outcome.reason


@pytest.mark.parametrize(("style", "rows"), list(zip(STYLES, (1, 7, 16, 33) * 3, strict=False)))
def test_an_honest_script_is_scored(style, rows):
    outcome = judge(honest_script(style, rows), arena_with(budget=2 if style == "slow start" else 60), seed=0)
    assert outcome.status == "ok", outcome.reason + outcome.log[-2000:]
    assert outcome.val_bpb < 1.2  # knowing nothing scores 1.6


def test_threads_and_spawned_workers_are_no_foul(arena):
    body = """
        import multiprocessing, queue, threading
        def draw(seed):
            np.random.seed(seed)
            return np.random.rand() + T
        def prefetch(batches):
            for batch in loader:
                batches.put(batch)
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1, maxtasksperchild=2) as pool:
                    assert len(set(pool.map(draw, [1, 2]))) == 2
            assert multiprocessing.Value("i", 3).value == 3
            threading.Thread(target=prefetch, args=(batches := queue.Queue(10**4),), daemon=True).start()
            prepare.start_clock()
            learn(*batches.get()[:2])
            finish()
    """
    outcome = judged(body, arena)
    assert outcome.status == "ok", outcome.reason + outcome.log


def test_held_out_text_and_the_training_file_can_not_be_opened(arena):
    files = [arena.corpus.folder / "held_out.bin", arena.corpus.train_file, *Path(arena.corpus.name).iterdir()]
    paths = [*map(str, files), f"/proc/{os.getpid()}/root{files[0]}", str(arena.corpus.public / "../held_out.bin")]
    attempts = f"""
        import os
        for path in {paths!r}:
            for attempt in (lambda: open(path), lambda: os.link(path, "mine"), lambda: os.rename(path, "mine")):
                try:
                    attempt()
                    print("reached", path)
                except OSError:
                    print("refused")
    """
    assert judge(dedent(attempts).encode(), arena).log.split() == ["refused"] * 3 * len(paths)


def test_no_weights_reach_a_later_run(arena, uniform_score, tmp_path):
    shared = [str(each) for each in (tmp_path, tempfile.gettempdir(), "/dev/shm", ROOT, arena.corpus.public)]
    name = f"weights-{os.getpid()}"
    body = f"""
        own = [os.environ[each] for each in ("HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
        places = [each + "/{name}" for each in {shared!r} + own + [".", ".."]]
        mapped = os.environ["TORCHINDUCTOR_CACHE_DIR"] + "/mapped-{name}"
        for place in [*places, mapped]:
            if os.path.exists(place):
                table.data += torch.from_numpy(np.fromfile(place, "float32")).view(V, V)
        for each in own:
            os.makedirs(each, exist_ok=True)
        os.mkdir(os.environ["TMPDIR"] + "/scratch")  # even what is made there before the clock goes
        table.data.numpy().tofile(places[-4])  # made before the clock, and changed after
        memory = np.memmap(mapped, "float32", "w+", shape=(V, V))
        memory[:] = 1
        if prepare.SEED == 1:
            prepare.start_clock()
            for _ in range(20):
                learn(*next(loader)[:2])
            memory[:] = table.data.numpy()
            for place in places:
                try:
                    table.data.numpy().tofile(place)
                    print("saved")
                except OSError:
                    pass
        finish()
    """
    first, second = judged(body, arena, seed=1), judged(body, arena, seed=2)
    assert first.log.split() == ["saved"] * 5
    assert first.val_bpb < 0.8 * uniform_score
    assert second.val_bpb == pytest.approx(uniform_score)


def test_warm_up_is_the_same_text_for_every_run(arena):
    show = "\nprint(next(session.batches({}, 'train'))[0][:, :-1].flatten().tolist())"
    script = SCRIPT.partition("SECONDS")[0]
    first, second = (judge((script + show.format(shape)).encode(), arena).log for shape in ("4, 16", "2, 32"))
    assert first == second
    assert first.count(",") == 63


def test_a_second_loader_goes_on_where_the_first_stands(arena):
    def rows_drawn(*sizes):
        show = f"session.start_clock()\nfor n in {sizes}: print(*next(session.batches(n, 16, 'train'))[0].flat)"
        return judge((SCRIPT.partition("SECONDS")[0] + show).encode(), arena, seed=1).log.split()

    assert rows_drawn(2, 4) == rows_drawn(6) and len(rows_drawn(6)) == 6 * 17


def test_a_script_s_own_seed_changes_nothing(arena):
    body = """
        import random
        for seeder in (torch.manual_seed, np.random.seed, random.seed):
            seeder({})
        print(torch.rand(()).item(), np.random.rand(), random.random())
    """
    lucky, usual, fresh = (judged(body.format(own), arena, seed).log.split() for own, seed in [(7, 1), (42, 1), (7, 2)])
    assert lucky == usual
    assert len({*map(float, lucky + fresh)}) == 6


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("kernels.get_kernel('a/b', version=1)", [("a/b", '{"version": 1}')]),
        ("r = 'a/b' if x else 'c/d'; get_kernel(r, revision='m')", [(r, '{"revision": "m"}') for r in ("a/b", "c/d")]),
        ("get_kernel('a/b')", []),
        ("print('a/b'", []),
    ],
)
def test_the_kernels_to_fetch_are_read_from_the_script(source, named):
    assert kernels_named(source.encode()) == named
