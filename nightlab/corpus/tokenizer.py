"""A byte-level BPE: trained by rustbpe, run by tiktoken. With no merges, its tokens are the bytes themselves."""

import gc
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self, overload

import numpy as np
import tiktoken
from numpy.typing import NDArray

# GPT-4's split, with numbers in pairs of digits as in autoresearch.
SPLIT_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
SPECIAL_TOKENS = [f"<|reserved_{index}|>" for index in range(4)]  # the first begins each document
FILE_NAME = "tokenizer.json"
SINGLE_BYTES = [bytes([value]) for value in range(256)]
WORTH_A_THREAD = 2000  # characters; handing a shorter text to a thread costs more than encoding it


class BytePairTokenizer:
    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces, self.is_bytes = pieces, pieces == SINGLE_BYTES
        self.enc = tiktoken.Encoding(
            "nightlab",
            pat_str=SPLIT_PATTERN,
            mergeable_ranks={piece: rank for rank, piece in enumerate(pieces)},
            special_tokens={name: rank for rank, name in enumerate(SPECIAL_TOKENS, len(pieces))},
        )

    @classmethod
    def train(cls, texts: Iterable[str], vocabulary: int) -> Self:
        import rustbpe

        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(iter(texts), vocabulary - len(SPECIAL_TOKENS), pattern=SPLIT_PATTERN)
        ranked = sorted(trainer.get_mergeable_ranks(), key=lambda pair: pair[1])
        return cls(list(dict.fromkeys(bytes(piece) for piece, _ in ranked)))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls([bytes.fromhex(piece) for piece in json.loads((folder / FILE_NAME).read_text())])

    def copy(self) -> Self:
        return type(self)(self._pieces)

    def save(self, folder: Path) -> None:
        (folder / FILE_NAME).write_text(json.dumps([piece.hex() for piece in self._pieces]))

    def get_vocab_size(self) -> int:
        return len(self._pieces) + len(SPECIAL_TOKENS)

    def get_bos_token_id(self) -> int:
        return len(self._pieces)

    def token_bytes(self) -> NDArray[np.int64]:
        """Each token's true length, even where it is part of a character. Special tokens weigh nothing."""
        return np.array([len(piece) for piece in self._pieces] + [0] * len(SPECIAL_TOKENS))

    @overload
    def encode(self, text: str, prepend: int | str | None = None, num_threads: int = 8) -> list[int]: ...
    @overload
    def encode(self, text: list[str], prepend: int | str | None = None, num_threads: int = 8) -> list[list[int]]: ...
    def encode(
        self, text: str | list[str], prepend: int | str | None = None, num_threads: int = 8
    ) -> list[int] | list[list[int]]:
        first = self.enc.encode_single_token(prepend) if isinstance(prepend, str) else prepend
        prefix = [] if first is None else [first]
        if isinstance(text, str):
            return prefix + self.enc.encode_ordinary(text)
        if sum(map(len, text)) < WORTH_A_THREAD * len(text):
            with _collector_paused():
                return [prefix + self.enc.encode_ordinary(each) for each in text]
        return [prefix + ids for ids in self.enc.encode_ordinary_batch(text, num_threads=num_threads)]

    def decode(self, ids: list[int]) -> str:
        return self.enc.decode(ids)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Making many small lists has it scan all of torch's objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
