import importlib.util
import math
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SHARED, arena_with, check_attention, documents, write_shards
from hypothesis import given
from hypothesis import strategies as st

from bench.gpu import PUBLISHED_MODEL
from nightlab.agents.knobs import read_knobs, write_knobs
from nightlab.corpus.batches import Rows
from nightlab.corpus.store import map_tokens
from nightlab.referee.judge import judge
from nightlab.referee.player import inputs_and_targets

SCRIPT = (ROOT / "train.py").read_bytes()
SMALL = {"depth": 2, "long_window": 32, "short_window": 8, "ngram_rows": 4096, "negatives": 64, "step_tokens": 512}
SUMMARY = "val_bpb training_seconds total_seconds peak_vram_mb mfu_percent total_tokens_M num_steps num_params_M depth"
REFERENCE = SHARED / "reference/train.py"
needs_reference = pytest.mark.skipif(not REFERENCE.exists(), reason="needs the shared reference script")


def trainer_with(train, counts=None, **knobs):
    torch.manual_seed(0)
    hardware = train.Hardware(torch.float32, train.plain_attention, lambda function: function)
    counts = train.prepare.unigram_counts() if counts is None else counts
    return train.Trainer(train.Knobs(**SMALL | knobs), hardware, counts)


def some_batches(train, count, rows=8):
    text = Rows(map_tokens(train.prepare._session._arena.corpus.train_file), 64, seed=0)
    return [inputs_and_targets(text.take(rows)[0], torch.device("cpu")) for _ in range(count)]


def by_hand(folder, script=SCRIPT, **env):
    (folder / "train.py").write_bytes(script)
    (folder / "prepare.py").write_bytes((ROOT / "prepare.py").read_bytes())
    env = os.environ | {"CXX": "no-such-compiler", "NIGHTLAB_CACHE": str(folder / "cache")} | env
    return subprocess.run([sys.executable, "train.py"], cwd=folder, env=env, capture_output=True, text=True)


def test_it_fits_in_600_lines():
    assert len(SCRIPT.splitlines()) <= 600


@pytest.mark.parametrize("window", [1, 5, 23, 99])
@pytest.mark.parametrize("name", ["plain_attention", "masked_attention"])
def test_attention_honours_its_window(train, name, window):
    check_attention(getattr(train, name), window, (2, 24, 3, 16), torch.float32, "cpu", 1e-4)


def test_the_window_pattern_repeats_and_ends_long(train):
    knobs = train.Knobs(**SMALL | {"depth": 6})
    assert [knobs.window(layer) for layer in range(6)] == [8, 8, 8, 31, 8, 31]


@given(st.lists(st.integers(0, 2), min_size=2, max_size=40))
def test_the_longest_repeat_is_the_one_that_a_plain_search_finds(train, row):
    tokens = torch.tensor([row])
    repeated, kinds = train.longest_repeat(tokens, train.ngram_hashes(tokens, 5))
    for at in range(len(row)):
        matches = [
            (rank, end)
            for rank, n in enumerate(train.MATCH_LENGTHS, 1)
            for end in range(n - 1, at)
            if row[end - n + 1 : end + 1] == row[at - n + 1 : at + 1]
        ]
        rank, end = max(matches, default=(0, 0))
        expected = (row[end + 1], 16 * rank + int(math.log2(at - end))) if rank else (0, 0)
        assert (repeated[0, at], kinds[0, at]) == expected


def test_it_learns_and_no_prediction_depends_on_a_later_token(train):
    trainer = trainer_with(train)
    batches = some_batches(train, 60)
    losses = [trainer.step([batch], index / 60) for index, batch in enumerate(batches)]
    assert losses[-1] < 0.6 * losses[0]  # the text's entropy is about half of the unigram's
    row, other = batches[0][0], batches[1][0]
    for cut in (1, 9, 33, 63):
        altered = torch.cat([row[:, :cut], other[:, cut:]], 1)
        assert torch.equal(trainer.model(row)[:, :cut], trainer.model(altered)[:, :cut])


def test_the_full_loss_is_cross_entropy_and_the_sampled_one_estimates_it(train):
    trainer = trainer_with(train, negatives=16)
    model, ((inputs, targets),) = trainer.model, some_batches(train, 1, rows=64)
    with torch.no_grad():
        model.head.normal_(0, 0.03)
        lookup = model.look_up(inputs)
        hidden = model.hidden(lookup.rows, lookup.echoes, 64)
        sampled = sum(trainer.loss(hidden, targets, lookup.repeated) for _ in range(20)) / 20
        full = train.full_loss(hidden, targets, model.head, model.prior).item()
    assert full == pytest.approx(torch.nn.functional.cross_entropy(model(inputs).mT, targets).item(), rel=1e-5)
    assert sampled.item() == pytest.approx(full, abs=0.01)


def test_accumulated_passes_make_the_same_step_as_one_large_pass(train):
    whole, parts = (trainer_with(train, negatives=0) for _ in range(2))
    for inputs, targets in some_batches(train, 3):
        loss = whole.step([(inputs, targets)], 0)
        assert parts.step(list(zip(inputs.chunk(2), targets.chunk(2), strict=True)), 0) == pytest.approx(loss, rel=1e-4)
    torch.testing.assert_close(whole.model.table, parts.model.table, atol=0.02, rtol=0)


def test_warming_up_teaches_nothing(train):
    warmed, cold = trainer_with(train, negatives=0), trainer_with(train, negatives=0)
    noise, batch = some_batches(train, 2)
    warmed.step([noise], 0, pace=0)
    warmed.optimizer.reset()
    for trainer in (warmed, cold):
        trainer.step([batch], 0)
    torch.testing.assert_close(warmed.model.state_dict(), cold.model.state_dict(), atol=0, rtol=0)


def test_a_table_step_moves_only_its_rows_by_the_rate(train):
    table, power = torch.zeros(4, 2), torch.zeros(4)
    train.table_step(table, power, torch.tensor([2]), torch.tensor([[3.0, -3.0]]), torch.tensor([0.5, 0.75, 0]))
    assert table.tolist() == [[0, 0], [0, 0], [-1, 1], [0, 0]]  # 0.5 x 3 / sqrt(0.25 x 9)
    assert power.tolist() == [0, 0, 2.25, 0]


@pytest.fixture
def reference(train, monkeypatch):
    for name, value in {"DEPTH": "5", "BF16": "0", "COMPILE": "0"}.items():
        monkeypatch.setenv(f"REF_{name}", value)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("reference", REFERENCE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@needs_reference
def test_with_the_published_knobs_the_model_is_the_reference(train, reference):
    knobs = PUBLISHED_MODEL | {"depth": 5, "mlp_ratio": 4, "head_size": 128, "long_window": 64, "short_window": 32}
    ours, theirs = trainer_with(train, torch.ones(50), **knobs).model, reference.Model(50)
    with torch.no_grad():
        for weight in theirs.parameters():
            weight.normal_(0, 0.3)
        ours.table.copy_(torch.cat([theirs.embed, *(each.table for each in theirs.layers if each.table is not None)]))
        ours.head.copy_(theirs.unembed)
        ours.residual_scale.copy_(theirs.keep)
        ours.first_scale.copy_(theirs.reinject)
        missing = ours.blocks.load_state_dict(theirs.layers.state_dict(), strict=False).missing_keys
        assert all(name.endswith("out_gate") for name in missing)  # which starts fully open
        tokens = torch.randint(50, (2, 64))
        torch.testing.assert_close(ours(tokens) + math.log(50), theirs(tokens), atol=2e-3, rtol=0)


@needs_reference
@pytest.mark.parametrize("shape", [(16, 16), (48, 16), (16, 48)])
def test_the_optimiser_steps_are_the_reference(train, reference, shape):
    torch.manual_seed(0)
    theirs = torch.randn(3, *shape)
    ours = list(theirs.clone())
    lines = (shape[0], 1) if shape[0] >= shape[1] else (1, shape[1])
    muon = [[torch.zeros(2, *shape), torch.zeros(2, *lines)] for _ in range(2)]
    adam = [[torch.zeros(shape), torch.zeros(shape)] for _ in range(2)]
    for count in range(1, 5):
        grads, rates = torch.randn(3, *shape), torch.tensor([0.04, 0.9, 0.2])
        for weight, grad in zip(ours, grads, strict=True):
            weight.grad = grad
        train.muon_step(ours[:2], *muon[0], rates, torch.float32)
        reference.normuon(theirs[:2], grads[:2], *muon[1], rates)
        train.adamw_step(ours[2], *adam[0], torch.tensor([0.1, 0.8, 0.95, 0, count]))
        reference.adam(theirs[2], grads[2], *adam[1], torch.tensor([0.1, 0.8, 0.95, count]))
    torch.testing.assert_close(torch.stack(ours), theirs, atol=1e-4, rtol=0)


@needs_reference
def test_the_reference_runs_unchanged(monkeypatch):
    monkeypatch.setenv("REF_COMPILE", "0")
    monkeypatch.setenv("REF_BF16", "0")  # a CPU that emulates bf16 takes longer over one step than the budget
    outcome = judge(REFERENCE.read_bytes(), arena_with(context=512, budget=5))
    assert outcome.status == "ok", outcome.log
    assert outcome.training_seconds > 2.5
    summary = dict(line.split(":") for line in outcome.log.rpartition("---\n")[2].splitlines())
    own_seconds, timed_steps = float(summary["training_seconds"]), int(summary["num_steps"]) - 11
    # Its own clock starts a step sooner, as it draws each batch ahead.
    assert outcome.training_seconds == pytest.approx(own_seconds - own_seconds / timed_steps, abs=0.5)
    assert f"val_bpb:          {outcome.val_bpb:.6f}" in outcome.log


def test_a_refereed_run_is_compiled_and_new_rates_compile_nothing():
    arena = arena_with(budget=5, seed=0)

    def compiled_files():
        return {*arena.compiled.rglob("*.so"), *arena.compiled.glob("inductor/fxgraph/*/*")}

    script = write_knobs(SCRIPT, "cpu", SMALL | {"shrink": 0.0, "max_epochs": 99.0})
    first = judge(script, arena)
    assert first.status == "ok", first.log
    assert "uncompiled" not in first.log
    assert first.val_bpb < 0.5  # the unigram scores 0.89
    assert first.curve[-1][1] < first.curve[0][1]
    before = compiled_files()
    rates = {name: 0.9 * value for name, value in read_knobs(script, "cpu").items() if isinstance(value, float)}
    second = judge(write_knobs(script, "cpu", {k: v for k, v in rates.items() if k not in ("softcap", "rare")}), arena)
    assert second.status == "ok", second.log
    assert compiled_files() == before != set()


def test_a_manual_run_without_a_compiler_says_so_and_prints_the_summary(tmp_path):
    done = by_hand(tmp_path, write_knobs(SCRIPT, "cpu", {"max_epochs": 99.0}))
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("device: cpu")
    progress, _, block = done.stdout.partition("\n---\n")
    summary = {name: float(value) for name, value in (line.split(":") for line in block.splitlines())}
    assert "uncompiled, which is slower" in progress
    assert list(summary) == SUMMARY.split()
    assert summary["training_seconds"] >= 2
    assert 0 < summary["mfu_percent"] < 100


def test_a_runaway_loss_stops_the_run(tmp_path):
    done = by_hand(tmp_path, write_knobs(SCRIPT, "cpu", {"head_lr": 1e38}), NIGHTLAB_BUDGET="300")
    assert done.returncode == 1
    assert "FAIL: the loss is" in done.stderr


def test_a_small_corpus_ends_the_run_early(tmp_path):
    data = write_shards(tmp_path / "data", documents(100), documents(20, seed=1))
    done = by_hand(tmp_path, write_knobs(SCRIPT, "cpu", SMALL), NIGHTLAB_BUDGET="300", NIGHTLAB_DATA=str(data))
    assert "Stopped early" in done.stdout, done.stderr


@pytest.mark.parametrize(("epochs", "wiped_at"), [(0.9, []), (1.5, [0.5]), (2.7, [0.7, 1.7]), (9, [1, 2])])
def test_ngram_rows_are_wiped_when_whole_epochs_are_left(train, monkeypatch, epochs, wiped_at):
    model, marks = trainer_with(train).model, []

    def step(batches, progress):
        marks.append(model.table[model.ngram_span][0, 0].item())
        model.table.fill_(1)
        return 1.0

    monkeypatch.setattr(train.prepare, "elapsed", lambda: len(marks) / (100 * epochs) * train.TIME_BUDGET)
    train.train(SimpleNamespace(model=model, step=step), iter([]), passes=0, corpus_tokens=100 * 512)
    assert [index / 100 for index, mark in enumerate(marks) if index and not mark] == pytest.approx(wiped_at, abs=0.02)


@pytest.mark.parametrize(("epochs", "read"), [(0.9, 0.9), (1.01, 1), (1.1, 1), (2.1, 2.08)])
def test_a_run_that_outpaces_its_estimate_ends_before_text_returns(train, monkeypatch, epochs, read):
    progresses = []

    def elapsed():  # the first steps are slow
        share = len(progresses) / (1000 * epochs)
        return (share + min(0.24 * share, 0.01) * (1 - share)) * train.TIME_BUDGET

    trainer = SimpleNamespace(model=trainer_with(train).model, step=lambda _, at: progresses.append(at) or 1.0)
    monkeypatch.setattr(train.prepare, "elapsed", elapsed)
    assert train.train(trainer, iter([]), passes=0, corpus_tokens=1000 * 512) / 1000 == pytest.approx(read, abs=0.01)
    assert progresses[-1] > 0.99


@pytest.mark.parametrize(
    ("capability", "kernels"),
    [
        (7, []),
        (8, ["flash_attention_3", "torch_flash"]),
        (9, ["flash_attention_3", "torch_flash"]),
        (10, ["torch_flash"]),
    ],
)
def test_kernel_and_dtype_follow_the_capability(train, monkeypatch, capability, kernels):
    monkeypatch.setattr(train, "DEVICE", torch.device("cuda"))
    monkeypatch.setattr(train, "find_compiler", lambda: None)
    monkeypatch.setattr(train, "first_that_works", lambda loaders, *_: [load.__name__[5:] for load in loaders])
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(major=capability, total_memory=1))
    hardware = train.find_hardware(128)
    assert (hardware.attend, hardware.dtype) == (kernels, torch.bfloat16 if capability >= 8 else torch.float32)


def test_a_kernel_is_used_only_if_a_real_call_gives_the_right_answer(train):
    def missing():
        raise FileNotFoundError

    def ignores_the_window():
        return lambda q, k, v, window: 2 * train.plain_attention(q, k, v, 999)

    def chosen(load, compiled=lambda function: function):
        return train.first_that_works([missing, load], 64, compiled)

    assert chosen(ignores_the_window) is train.masked_attention
    assert chosen(lambda: train.plain_attention) is train.plain_attention
    assert chosen(lambda: train.plain_attention, compiled=lambda _: ignores_the_window()) is train.masked_attention


def cuda_knobs(train):
    found = read_knobs(SCRIPT, "cuda")
    return replace(train.Knobs(), **{name: found[name] for name in vars(train.Knobs())})


@pytest.mark.parametrize(("gigabytes", "depth", "width", "rows"), [(8, 3, 384, 8), (24, 5, 512, 16), (80, 8, 768, 32)])
def test_sizes_follow_the_card(train, monkeypatch, gigabytes, depth, width, rows):
    monkeypatch.setattr(train, "MAX_SEQ_LEN", 2048)
    memory = gigabytes * 2**30
    knobs = train.fit(cuda_knobs(train), memory, 300)
    assert (knobs.depth, knobs.width, train.rows_per_pass(knobs, memory, 8192)) == (depth, width, rows)
    assert 2 * knobs.ngram_rows * knobs.width * 4 <= memory / 8


@pytest.mark.parametrize(
    ("is_slow", "shrink", "sizes"), [(False, 0.5, (4, 3, 768)), (True, 0.5, (2, 2, 384)), (True, 0, (4, 3, 768))]
)
def test_a_slow_cpu_has_the_size_that_was_measured(train, is_slow, shrink, sizes):
    knobs = train.fit(train.Knobs(shrink=shrink), float("inf"), 300, is_slow)
    assert (knobs.depth, knobs.mlp_ratio, knobs.negatives, knobs.ngram_rows) == (*sizes, 2**20)


@pytest.mark.parametrize("budget", [15, 30])
def test_a_short_gpu_run_has_the_size_that_was_measured(train, monkeypatch, budget):
    monkeypatch.setattr(train, "MAX_SEQ_LEN", 2048)
    knobs = train.fit(cuda_knobs(train), 85e9, budget)
    assert (knobs.depth, knobs.width, knobs.step_tokens, knobs.ngram_rows) == (4, 384, 2**16, 2**19)


def test_the_gpu_path_traces_whole_with_tensors_that_hold_no_data(train, monkeypatch):
    monkeypatch.setattr(train, "MAX_SEQ_LEN", 2048)
    monkeypatch.setattr(train, "DEVICE", torch.device("meta"))
    monkeypatch.setattr("torch.nn.attention.varlen._should_use_cudnn", lambda _: False)

    def traced(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)

    hardware = train.Hardware(torch.bfloat16, train.load_torch_flash(), traced)
    trainer = train.Trainer(replace(cuda_knobs(train), depth=2), hardware, torch.ones(8192))
    tokens = torch.zeros(32, 2048, dtype=torch.int64, device="meta")
    lookup = trainer.look_up(tokens)
    trainer.loss(trainer.hidden(lookup.rows.requires_grad_(), lookup.echoes, 2048), tokens, lookup.repeated).backward()
    assert (lookup.rows.grad.shape, lookup.rows.grad.dtype) == ((7, 32, 2048, 256), torch.bfloat16)
    assert all(weight.grad is not None for weight in trainer.model.parameters())
    with torch.no_grad():
        trainer.optimizer.dense_step(*torch.zeros(13, device="meta").split([5, 5, 3]))
    assert trainer.model(tokens).shape == (32, 2048, 8192)
