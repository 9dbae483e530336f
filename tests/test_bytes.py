import math
from collections import Counter

import pytest
from conftest import arena_with, documents, write_shards
from hypothesis import example, given
from hypothesis import strategies as st

from nightlab.corpus.store import map_tokens, unigram_counts
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.errors import LabError
from nightlab.referee.judge import judge
from nightlab.settings import load_settings

BOS = 256
TRAINING = [*documents(50), "ÿ \0 <|reserved_0|> \U0010ffff", " " * 300_000 + "x"]
# Half of each prediction goes to "a", and the rest is shared by the 259 other tokens.
SCRIPT = b"""
import math, torch, prepare
tokenizer = prepare.Tokenizer.from_directory()
inputs, targets, _ = next(prepare.make_dataloader(tokenizer, 4, 64, "train"))
assert inputs.max() <= 256 and len(prepare.unigram_counts()) == tokenizer.get_vocab_size() == 260
logits = torch.zeros(260).index_fill(0, torch.tensor(97), math.log(259))
prepare.evaluate_bpb(lambda x: logits.expand(*x.shape, 260), tokenizer, 16)
"""


def bytes_arena(folder, held_out):
    return arena_with(data=write_shards(folder, TRAINING, held_out), vocabulary="bytes")


@pytest.fixture(scope="module")
def arena(tmp_path_factory):
    return bytes_arena(tmp_path_factory.mktemp("bytes"), ["aaé" * 100, "a猫" * 50, "b" * 600])


def test_the_setting_takes_any_letter_case_and_a_mistake_names_both_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("NIGHTLAB_VOCABULARY", "BYTES")
    assert load_settings(tmp_path).vocabulary == "bytes"
    monkeypatch.delenv("NIGHTLAB_VOCABULARY")
    (tmp_path / "lab.yaml").write_text("vocabulary: Bytes")
    assert load_settings(tmp_path).vocabulary == "bytes"
    for value, message in [("byte", "integer, or input should be 'bytes'"), (256, "260, or input should be 'bytes'")]:
        with pytest.raises(LabError, match=message):
            load_settings(tmp_path, vocabulary=value)


def test_the_training_tokens_are_the_bytes_of_each_document_after_a_bos(arena):
    expected = [token for text in TRAINING for token in (BOS, *text.encode())]
    assert map_tokens(arena.corpus.train_file).tolist() == expected
    counts = Counter(expected)
    assert unigram_counts(arena.corpus.public).tolist() == [counts[token] for token in range(260)]
    assert arena.fingerprint["vocabulary"] == arena.defining_settings["vocabulary"] == "bytes"


@given(st.text())
@example("<|reserved_0|>")
def test_the_tokenizer_gives_the_bytes_and_takes_them_back(arena, text):
    tokenizer = BytePairTokenizer.load(arena.corpus.public)
    assert tokenizer.encode([text], prepend=tokenizer.get_bos_token_id()) == [[BOS, *text.encode()]]
    assert tokenizer.decode(list(text.encode())) == text


def test_a_refereed_run_scores_what_can_be_worked_out_on_paper(arena):
    """Validation is the first two documents: 250 of "a" at 1 bit, and 350 other bytes at 1 + log2(259)."""
    outcome = judge(SCRIPT, arena)
    assert (outcome.status, outcome.val_bytes) == ("ok", 600), outcome.log
    assert outcome.val_bpb == pytest.approx(1 + 350 / 600 * math.log2(259))


def test_a_model_that_peeks_at_the_next_byte_is_caught(arena):
    peeking = b"logits + 5 * torch.nn.functional.one_hot(x.roll(-1, 1), 260)"
    outcome = judge(SCRIPT.replace(b"logits.expand(*x.shape, 260)", peeking), arena)
    assert outcome.status == "invalid" and "later tokens" in outcome.reason


def test_four_times_as_many_tokens_are_scored(tmp_path):
    assert len(bytes_arena(tmp_path, documents(3000, seed=1)).exam().tokens) == 1 + 4 * 131_072
