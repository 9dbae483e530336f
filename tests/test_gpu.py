import pytest
import torch
from conftest import ROOT, arena_with, check_attention

from nightlab.agents.knobs import write_knobs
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
