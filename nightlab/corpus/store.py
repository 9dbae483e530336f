"""A prepared corpus on disk."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from nightlab.corpus.build import build_corpus
from nightlab.corpus.cache import cached_folder
from nightlab.corpus.sources import find_source
from nightlab.settings import Settings

FORMAT_VERSION = 1  # part of each folder's name, so another format is built afresh

Tokens = NDArray[np.uint16]


@dataclass(frozen=True)
class Corpus:
    name: str
    folder: Path
    digest: str  # of the tokens and the tokenizer

    @property
    def public(self) -> Path:
        """What a run may read at any time: the tokenizer and the unigram counts."""
        return self.folder / "public"

    @property
    def train_file(self) -> Path:
        return self.folder / "train.bin"

    def held_out(self, split: Literal["val", "test"], limit: int) -> Tokens:
        """A BOS token and up to `limit` tokens after it. The two splits share no document."""
        tokens = map_tokens(self.folder / "held_out.bin")
        starts = np.flatnonzero(tokens == tokens[0])[1:]
        wanted = min(limit + 1, len(tokens) // 2)
        boundary = starts[min(int(np.searchsorted(starts, wanted)), len(starts) - 1)]
        return np.array((tokens[:boundary] if split == "val" else tokens[boundary:])[: limit + 1])


def open_corpus(data: str, settings: Settings) -> Corpus:
    """Prepares the corpus unless a whole copy is cached."""
    source = find_source(data, settings)
    key = _short_hash([source.identity, settings.vocabulary])
    folder = settings.cache / "corpora" / f"v{FORMAT_VERSION}-{key}"
    digests = cached_folder(folder, partial(build_corpus, source, settings.vocabulary))
    return Corpus(data, folder, _short_hash(digests))


def map_tokens(file: Path | BinaryIO) -> Tokens:
    return np.asarray(np.memmap(file, "<u2", "r"))


def unigram_counts(public: Path) -> NDArray[np.int64]:
    return np.asarray(np.load(public / "unigram.npy"))


def _short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
