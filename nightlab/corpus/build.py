"""Turns a source's documents into token files."""

import itertools
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nightlab.corpus.cutting import cut_at_lines
from nightlab.corpus.progress import Advance, progress
from nightlab.corpus.sources import Source
from nightlab.corpus.split import LEAST_HELD_OUT, Split
from nightlab.corpus.tokenizer import SINGLE_BYTES, SPECIAL_TOKENS, BytePairTokenizer
from nightlab.device import usable_cores
from nightlab.errors import LabError
from nightlab.settings import Vocabulary
from nightlab.text import note

PIECE_CHARS = 100_000  # the pattern's engine overflows its stack on much longer runs of one character
TASK_CHARS = 1_000_000
# The trainer keeps each distinct word. In Chinese that is each phrase, at about 150 bytes a character, so its
# sample also ends after this many bytes beyond each character's first.
SAMPLE_EXTRA_BYTES = 12_000_000
BOS = SPECIAL_TOKENS[0]


def build_corpus(source: Source, vocabulary: Vocabulary, folder: Path) -> None:
    public, scratch = folder / "public", folder / "scratch"
    public.mkdir()
    scratch.mkdir()
    split = source.split(scratch)
    held_out = list(itertools.islice(split.held_out(), LEAST_HELD_OUT))
    if len(held_out) < LEAST_HELD_OUT or next(split.training(), None) is None:
        raise LabError(
            "The corpus is too small to split: training, validation and test each need a distinct document. "
            "Give it about 100 documents or more, or 1 MB of text."
        )
    if vocabulary == "bytes":
        tokenizer = BytePairTokenizer(SINGLE_BYTES)
    else:
        note("Training the tokenizer.")
        tokenizer = train_tokenizer(split, source.sample_chars, vocabulary)
    tokenizer.save(public)
    note("Tokenising the text.")
    with progress("Tokenising", split.size) as advance:
        _write_tokens(tokenizer, split.held_out(), folder / "held_out.bin", advance)
        np.save(public / "unigram.npy", _write_tokens(tokenizer, split.training(), folder / "train.bin", advance))
    shutil.rmtree(scratch)


def train_tokenizer(split: Split, sample_chars: int, vocabulary: int) -> BytePairTokenizer:
    def pieces(advance: Advance) -> Iterator[str]:
        extra_bytes = 0
        for task in itertools.islice(_tasks(split.training()), sample_chars // TASK_CHARS):
            yield from (piece for text in task for piece in cut_at_lines(text, PIECE_CHARS))
            advance(TASK_CHARS)
            extra_bytes += sum(len(text.encode()) - len(text) for text in task)
            if extra_bytes >= SAMPLE_EXTRA_BYTES:
                return

    with progress("Training", min(sample_chars, split.size) + TASK_CHARS) as advance:
        return BytePairTokenizer.train(pieces(advance), vocabulary)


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


def _write_tokens(
    tokenizer: BytePairTokenizer, documents: Iterable[str], path: Path, advance: Advance
) -> NDArray[np.int64]:
    """Writes each document after a BOS token, and returns how often each token occurs."""
    counts = np.zeros(tokenizer.get_vocab_size(), np.int64)
    cores = usable_cores()
    waiting: deque[tuple[Future[NDArray[np.uint16]], int]] = deque()

    own = threading.local()

    def encode(task: list[str]) -> NDArray[np.uint16]:
        if tokenizer.is_bytes:
            return _encode_bytes(task, tokenizer.get_bos_token_id())
        # Threads that share a tiktoken encoding contend for its regex's memory: two were slower than one.
        if not hasattr(own, "tokenizer"):
            own.tokenizer = tokenizer.copy()
        return _encode(own.tokenizer, task)

    def write_until(left: int) -> None:
        while len(waiting) > left:
            future, size = waiting.popleft()
            file.write((tokens := future.result()).data)
            counts[:] += np.bincount(tokens, minlength=len(counts))
            advance(size)

    with path.open("wb") as file, ThreadPoolExecutor(cores) as pool:
        for task in _tasks(documents):
            waiting.append((pool.submit(encode, task), sum(map(len, task))))
            write_until(4 * cores)  # a few at a time bounds the memory
        write_until(0)
    return counts


def _encode_bytes(documents: list[str], bos: int) -> NDArray[np.uint16]:
    marked = b"\xff" + b"\xff".join(map(str.encode, documents))  # UTF-8 never holds this byte
    tokens = np.frombuffer(marked, np.uint8).astype("<u2")
    tokens[tokens == 0xFF] = bos
    return tokens


def _encode(tokenizer: BytePairTokenizer, documents: list[str]) -> NDArray[np.uint16]:
    encode = tokenizer.enc.encode_to_numpy
    parts: list[NDArray[np.uint32]] = []
    for is_plain, group in itertools.groupby(documents, lambda text: len(text) <= PIECE_CHARS and BOS not in text):
        if is_plain:  # one call for many, or threads with short documents would only queue for Python's lock
            parts.append(encode(BOS + BOS.join(group), allowed_special={BOS}, disallowed_special=()))
            continue
        for document in group:
            parts.append(np.array([tokenizer.get_bos_token_id()], np.uint32))
            parts += (encode(piece, disallowed_special=()) for piece in cut_at_lines(document, PIECE_CHARS))
    return np.concatenate(parts).astype("<u2")
