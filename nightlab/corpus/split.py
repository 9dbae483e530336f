"""Distinct documents, each on one side only: for training, or held out."""

import hashlib
import itertools
import marshal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightlab.corpus.tables import parquet_cells
from nightlab.decoding import unzipped

HELD_OUT_ONE_IN = 20
LEAST_HELD_OUT = 2  # one to validate and one to test
BUFFER_BYTES = 100_000_000
OVERHEAD_BYTES = 150  # of each document in the buffer


@dataclass(frozen=True)
class Split:
    training: Callable[[], Iterator[str]]
    held_out: Callable[[], Iterator[str]]
    size: int  # characters in all, roughly


def split_by_file(shards: Sequence[Path], column: str) -> Split:
    """Holds out the last shard, and keeps the order."""

    def distinct(files: Sequence[Path], seen: set[int]) -> Iterator[str]:
        for text in parquet_documents(files, column):
            if not text.isspace() and (key := _key(text.encode())) not in seen:
                seen.add(key)
                yield text

    held_out: set[int] = set()
    size = sum(map(len, distinct(shards[-1:], held_out)))
    size = size * sum(shard.stat().st_size for shard in shards) // shards[-1].stat().st_size
    return Split(lambda: distinct(shards[:-1], set(held_out)), lambda: distinct(shards[-1:], set()), size)


def split_by_content(documents: Iterable[str], scratch: Path) -> Split:
    """In order of hash, so that names and order don't matter, and every stretch is a fair sample of the rest.

    The sort goes through files in `scratch`, so that one 256th of the text is in memory at a time.
    """
    size = _spill_all(documents, scratch)

    def side(name: str) -> Iterator[str]:
        for bucket in sorted(scratch.glob(f"{name}-*")):
            distinct: dict[int, bytes] = {}
            with bucket.open("rb") as file:
                while length := file.read(8):
                    distinct.update(marshal.loads(file.read(int.from_bytes(length))))
            for key in sorted(distinct):
                yield distinct[key].decode()

    def training() -> Iterator[str]:
        return itertools.islice(side("training"), lacking, None)

    def held_out() -> Iterator[str]:
        return itertools.chain(side("held"), itertools.islice(side("training"), lacking))

    # In a small corpus, chance may hold out too few. Training's first documents make up for them.
    lacking = LEAST_HELD_OUT - len(list(itertools.islice(side("held"), LEAST_HELD_OUT)))
    return Split(training, held_out, size)


def parquet_documents(files: Iterable[Path], column: str) -> Iterator[str]:
    for file in files:
        with unzipped(file) as (content, _):
            yield from parquet_cells(content, file, column)


def _spill_all(documents: Iterable[str], scratch: Path) -> int:
    buckets: defaultdict[tuple[bool, int], dict[int, bytes]] = defaultdict(dict)

    def spill() -> None:
        for (is_held, number), bucket in buckets.items():
            with (scratch / f"{'held' if is_held else 'training'}-{number:03}").open("ab") as file:
                packed = marshal.dumps(bucket)
                file.writelines([len(packed).to_bytes(8), packed])
        buckets.clear()

    size = buffered = 0
    for text in documents:
        if text and not text.isspace():
            content = text.encode(errors="replace")  # JSON can spell half a character
            key = _key(content)
            buckets[key % HELD_OUT_ONE_IN == 0, key >> 56][key] = content
            size += len(text)
            if (buffered := buffered + len(content) + OVERHEAD_BYTES) > BUFFER_BYTES:
                spill()
                buffered = 0
    spill()
    return size


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
