import itertools

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from conftest import arena_with, documents, write_shards
from hypothesis import given
from hypothesis import strategies as st

from nightlab.corpus.batches import Rows
from nightlab.corpus.cache import cached_folder
from nightlab.corpus.cutting import cut_at_lines
from nightlab.corpus.store import map_tokens, unigram_counts
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.errors import LabError


def texts_in(corpus, tokens):
    tokenizer = BytePairTokenizer.load(corpus.public)
    parts = np.split(tokens, np.flatnonzero(tokens == tokenizer.get_bos_token_id()))[1:]
    return [tokenizer.decode(part[1:].tolist()) for part in parts]


def splits(corpus):
    tokens = [map_tokens(corpus.train_file), corpus.held_out("val", 10**6), corpus.held_out("test", 10**6)]
    return [texts_in(corpus, each) for each in tokens]


def test_shards_keep_every_document_whole_once_and_on_one_side(tmp_path):
    long = " " * 300_000 + "x" * 150_000 + "<|reserved_0|> the end"
    train, held = [*documents(30), long], documents(10, seed=1)
    data = write_shards(tmp_path, [*train, train[0], None, "", held[3]], [*held, held[0]])
    training, validation, test = splits(arena_with(data=data).corpus)
    assert training == train
    assert validation + test == held
    assert 3 <= len(validation) <= 7


def test_the_tokenizer_never_sees_held_out_text(tmp_path):
    data = write_shards(tmp_path, documents(30), ["zqzqzq " * 500, "zqzq " * 500])
    tokenizer = BytePairTokenizer.load(arena_with(data=data).corpus.public)
    assert len(tokenizer.encode("zqzq")) == 4
    assert len(tokenizer.encode(" follows")) == 1


def test_other_corpora_are_split_by_content_and_not_by_order_or_name(tmp_path):
    texts = documents(300)
    for name, ordered in (("a.parquet", texts), ("B.PARQUET", texts[::-1])):
        pyarrow.parquet.write_table(pyarrow.table({"Text": ordered}), tmp_path / name)
    one, other = (splits(arena_with(data=tmp_path / name).corpus) for name in ("a.parquet", "B.PARQUET"))
    assert one[1:] == other[1:]
    assert all(one)
    assert sorted(itertools.chain(*one)) == sorted(texts)


def test_validation_and_test_take_the_first_tokens_of_separate_documents(arena):
    everything = map_tokens(arena.corpus.folder / "held_out.bin")
    validation, test = arena.corpus.held_out("val", 500), arena.corpus.held_out("test", 500)
    start = 501 + list(everything[501:]).index(everything[0])
    assert list(validation) == list(everything[:501])
    assert list(test) == list(everything[start : start + 501])


def test_unigram_counts_are_those_of_the_training_split(arena):
    counts = unigram_counts(arena.corpus.public)
    assert list(counts) == list(np.bincount(map_tokens(arena.corpus.train_file), minlength=len(counts)))


@given(st.text())
def test_any_text_survives_the_tokenizer_and_weighs_its_true_bytes(arena, text):
    tokenizer = BytePairTokenizer.load(arena.corpus.public)
    ids = tokenizer.encode(text, prepend=tokenizer.get_bos_token_id())
    assert tokenizer.decode(ids[1:]) == text
    assert tokenizer.token_bytes()[ids].sum() == len(text.encode())
    assert tokenizer.encode([text], prepend="<|reserved_0|>") == [ids]


@given(st.text(alphabet="ab\n"), st.integers(1, 9))
def test_cutting_loses_nothing(text, limit):
    pieces = list(cut_at_lines(text, limit))
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= limit for piece in pieces)


@given(st.integers(5, 400), st.integers(1, 20), st.integers(0, 99))
def test_an_epoch_makes_every_token_a_target(size, length, seed):
    stream = map(Rows(np.arange(size, dtype=np.uint16), length, seed).take, itertools.repeat(1))
    rows = np.concatenate([batch for batch, _ in itertools.takewhile(lambda pair: pair[1] == 1, stream)])
    assert set(rows[:, 1:].flat) == set(range(size))
    assert rows[:, 1:].size < size + length
    assert ((rows[:, :-1] + 1) % size == rows[:, 1:]).all()


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "manifest"])
def test_a_damaged_cache_is_rebuilt(tmp_path, damage):
    data = write_shards(tmp_path, documents(20), documents(4, seed=1))
    corpus = arena_with(data=data).corpus
    whole = corpus.train_file.read_bytes()
    if damage == "delete":
        corpus.train_file.unlink()
    elif damage == "manifest":
        (corpus.folder / "manifest.json").write_bytes(b"\xff{")
    else:
        corpus.train_file.write_bytes(whole[:-2] if damage == "cut" else whole[:-1] + b"\x07")
    assert arena_with(data=data).corpus.digest == corpus.digest
    assert corpus.train_file.read_bytes() == whole


def test_an_interrupted_build_is_never_used(tmp_path):
    (tmp_path / "entry.partial").mkdir()
    (tmp_path / "entry.partial" / "half").write_text("left by kill -9")
    digests = cached_folder(tmp_path / "entry", lambda folder: (folder / "whole").write_text("x"))
    assert list(digests) == ["whole"]


def test_a_changed_corpus_is_noticed(tmp_path):
    before = arena_with(data=write_shards(tmp_path, documents(20), documents(4, seed=1)))
    after = arena_with(data=write_shards(tmp_path, documents(20, seed=2), documents(4, seed=1)))
    assert before.fingerprint["data"] != after.fingerprint["data"]


def test_builtin_is_deduplicated_and_frozen_at_first_use(tmp_path, monkeypatch):
    source = tmp_path / "lib"
    source.mkdir()
    texts = documents(200)
    for index, text in enumerate([*texts, texts[0]]):
        (source / f"m{index}.py").write_text(text, "utf-8")
    (source / "broken.py").write_bytes(b"\xff\xfe\x00")
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(source))
    first = arena_with(data="builtin", cache=tmp_path / "cache").corpus
    assert sorted(itertools.chain(*splits(first))) == sorted(texts)
    (source / "later.py").write_text("print('installed later')")
    assert splits(arena_with(data="builtin", cache=tmp_path / "cache", vocabulary=300).corpus)[0] == splits(first)[0]


@pytest.mark.parametrize(
    ("shards", "message"),
    [([["one"], ["two"]], "too small"), ([["a", "b"], ["a", "b"]], "too small"), ([], "holds no text")],
)
def test_a_corpus_that_cannot_be_split_is_refused(tmp_path, shards, message):
    with pytest.raises(LabError, match=message):
        arena_with(data=write_shards(tmp_path, *shards))


def test_bad_files_are_named(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": ["x"]}), tmp_path / "a.parquet")
    (tmp_path / "b.parquet").write_text("not parquet")
    for name, message in (("a.parquet", "no column named `text`. It has: body"), ("b.parquet", "b.parquet")):
        with pytest.raises(LabError, match=message):
            arena_with(data=tmp_path / name)
    with pytest.raises(LabError, match="there is no"):
        arena_with(data="climbmax")
