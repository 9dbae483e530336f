"""Turns a source's documents into token files."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nightlab.corpus.builtin import cut_at_lines
from nightlab.corpus.sources import Source, Split
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.device import usable_cores
from nightlab.errors import LabError
from nightlab.text import note

TOKENIZER_SAMPLE_CHARS = 100_000_000
PIECE_CHARS = 100_000  # the pattern's engine overflows its stack on much longer runs of one character
TASK_CHARS = 1_000_000


def build_corpus(source: Source, vocabulary: int, folder: Path) -> None:
    split = Split(source)
    held_out = list(split.held_out())
    if len(held_out) < 2 or next(split.training(), None) is None:
        raise LabError(
            "The corpus is too small to split: training, validation and test each need a distinct document. "
            "Give it about 100 documents or more."
        )
    public = folder / "public"
    public.mkdir()
    note("Training the tokenizer.")
    sample = itertools.islice(_tasks(split.training()), TOKENIZER_SAMPLE_CHARS // TASK_CHARS)
    pieces = (piece for task in sample for text in task for piece in cut_at_lines(text, PIECE_CHARS))
    tokenizer = BytePairTokenizer.train(pieces, vocabulary)
    tokenizer.save(public)
    note("Tokenising the text.")
    _write_tokens(tokenizer, held_out, folder / "held_out.bin")
    np.save(public / "unigram.npy", _write_tokens(tokenizer, split.training(), folder / "train.bin"))


def _tasks(documents: Iterable[str]) -> Iterator[list[str]]:
    task: list[str] = []
    size = 0
    for document in documents:
        task.append(document)
        size += len(document)
        if size >= TASK_CHARS:
            yield task
            task, size = [], 0
    if task:
        yield task


def _write_tokens(tokenizer: BytePairTokenizer, documents: Iterable[str], path: Path) -> NDArray[np.int64]:
    """Writes each document after a BOS token, and returns how often each token occurs."""
    bos = np.array([tokenizer.get_bos_token_id()], np.uint32)

    def encode(task: list[str]) -> NDArray[np.uint16]:
        parts = []
        for document in task:
            parts.append(bos)
            for piece in cut_at_lines(document, PIECE_CHARS):
                parts.append(tokenizer.enc.encode_to_numpy(piece, disallowed_special=()))
        return np.concatenate(parts).astype("<u2")

    counts = np.zeros(tokenizer.get_vocab_size(), np.int64)
    tasks, cores = _tasks(documents), usable_cores()
    with path.open("wb") as file, ThreadPoolExecutor(cores) as pool:
        while some := list(itertools.islice(tasks, 8 * cores)):  # a few at a time bounds the memory
            for tokens in pool.map(encode, some):
                file.write(tokens.data)
                counts += np.bincount(tokens, minlength=len(counts))
    return counts
