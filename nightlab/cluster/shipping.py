"""How a corpus reaches a node. Its held-out text stays out of the node's files and of Ray's object store."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from nightlab.corpus.cache import MANIFEST, cached_folder, claim
from nightlab.corpus.store import Corpus, HeldOut, Tokens
from nightlab.errors import LabError
from nightlab.referee.arena import Arena

HELD_OUT = "held_out.bin"
PIECE_BYTES = 2**23
# Ray puts a value of over 100 KB in its object store: shared memory, which asks for no token and can spill to disk.
SECRET_PIECE_TOKENS = 45_000


@dataclass(frozen=True)
class ShippedCorpus(Corpus):
    fetch: Callable[[HeldOut], Tokens] = field(kw_only=True)

    def held_out(self, split: HeldOut, limit: int) -> Tokens:
        return self.fetch(split)[: limit + 1]


@dataclass(frozen=True)
class Shipment:
    corpus: Corpus  # as the driver has it
    digests: dict[str, str]  # of its files

    @classmethod
    def of(cls, corpus: Corpus) -> Self:
        return cls(corpus, json.loads((corpus.folder / MANIFEST).read_bytes()))

    def receive(
        self, cache: Path, public: Callable[[str, int], bytes], held_out: Callable[[HeldOut, int], bytes]
    ) -> Corpus:
        """The two functions ask the driver for a piece. One worker on each node fetches the files, once."""
        wanted = {name: digest for name, digest in self.digests.items() if name != HELD_OUT}

        def download(folder: Path) -> None:
            for name in wanted:
                (folder / name).parent.mkdir(exist_ok=True)
                with (folder / name).open("wb") as file:
                    while piece := public(name, file.tell()):
                        file.write(piece)

        @functools.cache
        def fetch(split: HeldOut) -> Tokens:
            text = bytearray()
            while piece := held_out(split, len(text) // 2):
                text += piece
            return np.frombuffer(text, np.uint16)

        folder = cache / "corpora" / self.corpus.folder.name  # the driver's own, if it shares this cache
        if not ((folder / MANIFEST).exists() and json.loads((folder / MANIFEST).read_bytes()) == self.digests):
            folder = cache / "shipped" / self.corpus.digest
            if cached_folder(folder, download) != wanted:
                raise LabError(f"The data in {folder} is not what the driver has. Remove that folder.")
        corpus = ShippedCorpus(self.corpus.name, folder, self.corpus.digest, folder / "public", fetch=fetch)
        claim(folder, corpus)
        return corpus


def public_piece(corpus: Corpus, name: str, start: int) -> bytes:
    with (corpus.folder / name).open("rb") as file:
        file.seek(start)
        return file.read(PIECE_BYTES)


def held_out_piece(arena: Arena, split: HeldOut, start: int) -> bytes:
    return _scored(arena.corpus, split, arena.scored_tokens)[start:][:SECRET_PIECE_TOKENS].tobytes()


@functools.lru_cache(maxsize=2)
def _scored(corpus: Corpus, split: HeldOut, count: int) -> Tokens:
    return corpus.held_out(split, count)
