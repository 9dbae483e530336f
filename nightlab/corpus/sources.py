"""Where documents come from, and which of them are held out."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nightlab.corpus.builtin import frozen_builtin
from nightlab.corpus.download import CLIMBMIX, TINYSTORIES, download
from nightlab.errors import LabError
from nightlab.settings import Settings

HELD_OUT_ONE_IN = 20


@dataclass(frozen=True)
class Source:
    identity: str  # changes whenever the text may have
    files: Callable[[], Sequence[Path]]  # called only when the tokens are not cached
    last_file_held_out: bool  # else each document's content decides


def find_source(data: str, settings: Settings) -> Source:
    fetch = partial(download, cache=settings.cache, workers=settings.download_workers)
    if data == "builtin":
        return Source(data, lambda: [frozen_builtin(settings.cache)], last_file_held_out=False)
    if data == "climbmix":
        names = [f"shard_{index:05}.parquet" for index in (*range(settings.num_shards), 6542)]
        return Source(f"{CLIMBMIX.revision} {len(names)}", partial(fetch, CLIMBMIX, names), last_file_held_out=True)
    if data == "tinystories":
        names = list(TINYSTORIES.checksums)
        return Source(TINYSTORIES.revision, partial(fetch, TINYSTORIES, names), last_file_held_out=False)
    return _local_source(Path(data))


def _local_source(path: Path) -> Source:
    if not path.exists():
        raise LabError(f"There is no {path}. `data` takes builtin, climbmix, tinystories or a path.")
    found = sorted(path.iterdir(), key=_in_number_order) if path.is_dir() else [path]
    files = [file for file in found if file.suffix.lower() == ".parquet" and not file.name.startswith(".")]
    if not files:
        raise LabError(f"{path} is neither a parquet file nor a folder that holds some.")
    are_shards = len(files) > 1 and all(file.name.lower().startswith("shard_") for file in files)
    stamps = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]
    return Source(repr(stamps), lambda: files, last_file_held_out=are_shards)


def _in_number_order(file: Path) -> tuple[int, str]:
    return len(file.name), file.name.lower()  # shard_9 comes before shard_10


class Split:
    """Distinct documents, each on one side only."""

    def __init__(self, source: Source) -> None:
        self._files, self._by_file = source.files(), source.last_file_held_out
        last_file = _distinct(self._files[-1:], set()) if self._by_file else ()
        self._in_last_file = {key for key, _ in last_file}

    def training(self) -> Iterator[str]:
        if self._by_file:
            return (text for _, text in _distinct(self._files[:-1], set(self._in_last_file)))
        return (text for key, text in _distinct(self._files, set()) if key % HELD_OUT_ONE_IN)

    def held_out(self) -> Iterator[str]:
        if self._by_file:
            return (text for _, text in _distinct(self._files[-1:], set()))
        # In order of hash, so that validation and test are alike even if the files are sorted by subject.
        chosen = (pair for pair in _distinct(self._files, set()) if not pair[0] % HELD_OUT_ONE_IN)
        return (text for _, text in sorted(chosen))


def _distinct(files: Sequence[Path], seen: set[int]) -> Iterator[tuple[int, str]]:
    for file in files:
        for text in _read_parquet(file):
            key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
            if key not in seen:
                seen.add(key)
                yield key, text


def _read_parquet(file: Path) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as parquet:
            names = parquet.schema_arrow.names
            column = next((name for name in names if name.strip().lower() == "text"), None)
            if column is None:
                raise LabError(f"{file} has no column named `text`. It has: {', '.join(names)}.")
            for batch in parquet.iter_batches(1024, columns=[column]):
                texts = batch.column(0).cast(pyarrow.large_string()).to_pylist()
                yield from (text for text in texts if text and not text.isspace())
    except (pyarrow.ArrowException, OSError) as error:
        raise LabError(f"Can't read text from {file}: {error}") from None
