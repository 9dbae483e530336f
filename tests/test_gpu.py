import pytest
import torch
from conftest import ROOT, arena_with, check_attention
from learners import CPU, TINY, sums, symbols, teach

from nightlab.agents.knobs import write_knobs
from nightlab.learner.exam import Score
from nightlab.learner.growth import give_birth
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.recipe import PRESETS
from nightlab.learner.store import Store
from nightlab.learner.writing import write
from nightlab.referee.judge import judge

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("window", [1, 100, 511])
@pytest.mark.parametrize("name", ["flash_attention_3", "torch_flash", "masked_attention"])
def test_each_back_end_matches_fp32_forward_and_backward(train, name, window):
    capability = torch.cuda.get_device_capability()[0]
    if name == "masked_attention":
        attend = train.masked_attention
    elif (load := getattr(train, f"load_{name}")) not in train.flash_loaders(capability):
        pytest.skip(f"{name} has no build for this card")
    else:
        try:
            attend = load()
        except Exception as error:
            if name == "torch_flash":
                raise
            pytest.skip(f"FlashAttention 3 can't be fetched: {error}")
    check_attention(attend, window, (2, 512, 3, 128), train.DTYPES[capability >= 8], "cuda", 0.05)


def test_a_refereed_run_learns():
    script = write_knobs((ROOT / "train.py").read_bytes(), "cuda", {"step_tokens": 2**15})
    outcome = judge(script, arena_with(device="cuda", context=2048, budget=3))
    assert outcome.status == "ok", outcome.log
    assert "uncompiled" not in outcome.log
    assert outcome.val_bpb < 0.6  # the unigram scores 0.89
    assert outcome.peak_memory_mb > 0


def test_the_learner_learns_pages_and_agrees_with_the_cpu(tmp_path):
    state = first_state(PRESETS["small"].changed(**TINY | {"chunk": 64, "context_start": 80}), "small", 0)
    learner, text = teach(Learner(state, Store(tmp_path), torch.device("cuda")), 100), symbols(sums(2000, 3))
    give_birth(learner)
    on_cpu = Learner.restore(learner.snapshot(), learner.store, CPU)
    assert Score.of(learner, text).loss == pytest.approx(Score.of(on_cpu, text).loss, abs=0.03)
    assert Score.of(learner, text).loss < 2 and learner.pool.loads["disk"] > 8
    assert next(write(learner, b"12 + 7", 0, False, 0)).text in "0123456789 "
