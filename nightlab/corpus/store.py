"""A prepared corpus on disk."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from nightlab.corpus.build import build_corpus
from nightlab.corpus.cache import cached_folder, claim, remove_unclaimed
from nightlab.corpus.sources import find_source
from nightlab.settings import Settings

FORMAT_VERSION = 2  # part of each folder's name, so another format is built afresh
MANY_PASSES = 2.5  # below train.py's `max_epochs`, so a run that it cuts short is pointed out

Tokens = NDArray[np.uint16]
HeldOut = Literal["val", "test"]


@dataclass(frozen=True)
class Corpus:
    name: str
    folder: Path
    digest: str  # of the tokens and the tokenizer
    public: Path  # what a run may read at any time: the tokenizer and the unigram counts
    sources: tuple[Path, ...] = ()  # the user's file or folder, then what its links lead to outside it

    @property
    def train_file(self) -> Path:
        return self.folder / "train.bin"

    def held_out(self, split: HeldOut, limit: int) -> Tokens:
        """A BOS token and up to `limit` tokens after it. The two splits share no document."""
        tokens = map_tokens(self.folder / "held_out.bin")
        starts = np.flatnonzero(tokens == tokens[0])[1:]
        wanted = min(limit + 1, len(tokens) // 2)
        boundary = starts[min(int(np.searchsorted(starts, wanted)), len(starts) - 1)]
        return np.array((tokens[:boundary] if split == "val" else tokens[boundary:])[: limit + 1])


def open_corpus(data: str, settings: Settings) -> Corpus:
    """Prepares the corpus unless a whole copy is cached, and removes its older copies that nothing is using."""
    source = find_source(data, settings)
    corpora, family = settings.cache / "corpora", f"v{FORMAT_VERSION}-{_short_hash([source.name, settings.vocabulary])}"
    folder = corpora / f"{family}-{_short_hash(source.state)}"
    corpora.mkdir(parents=True, exist_ok=True)
    with FileLock(corpora / f"{family}.lock"):
        digests = cached_folder(folder, partial(build_corpus, source, settings.vocabulary))
        corpus = Corpus(data, folder, _short_hash(digests), folder / "public", source.paths)
        claim(folder, corpus)
        for older in {path.with_suffix("") for path in corpora.glob(f"{family}-*")} - {folder}:
            remove_unclaimed(older)
    return corpus


def repetition_note(corpus: Corpus, tokens_drawn: int) -> str:
    """A warning if a run that drew so many tokens read the corpus often enough to memorise it, else nothing."""
    size = int(unigram_counts(corpus.public).sum())
    if tokens_drawn < MANY_PASSES * size:
        return ""
    return (
        f"The corpus is small: a run read its {size:,} training tokens {tokens_drawn / size:,.1f} times. Models will "
        "memorise it, and the night will favour changes that curb that. Add more text, or lower `budget`."
    )


def map_tokens(file: Path | BinaryIO) -> Tokens:
    return np.asarray(np.memmap(file, "<u2", "r"))


def unigram_counts(public: Path) -> NDArray[np.int64]:
    return np.asarray(np.load(public / "unigram.npy"))


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
