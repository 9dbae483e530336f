"""Where documents come from."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nightlab.corpus.builtin import frozen_builtin
from nightlab.corpus.cache import stamp
from nightlab.corpus.download import CLIMBMIX, TINYSTORIES, download
from nightlab.corpus.finding import Finder
from nightlab.corpus.reading import own_documents
from nightlab.corpus.split import Split, parquet_documents, split_by_content, split_by_file
from nightlab.settings import Settings

TEXT_COLUMN = "text"
SHARD_NAME = re.compile(r"shard_.*\.parquet", re.IGNORECASE)
SAMPLE_CHARS = 100_000_000
OWN_SAMPLE_CHARS = 20_000_000  # it may hold anything, and the trainer's memory grows with its distinct words


@dataclass(frozen=True)
class Source:
    name: object  # tells this corpus from others
    state: object  # changes whenever its text may have
    split: Callable[[Path], Split]  # given a scratch folder, and called only when the tokens are not cached
    paths: tuple[Path, ...] = ()  # where the user's own text is
    sample_chars: int = SAMPLE_CHARS  # that the tokenizer is trained on


def find_source(data: str, settings: Settings) -> Source:
    fetch = partial(download, cache=settings.cache, workers=settings.download_workers)
    if data == "builtin":
        return Source(data, None, partial(_split_parquet, lambda: [frozen_builtin(settings.cache)]))
    if data == "climbmix":
        names = [f"shard_{index:05}.parquet" for index in (*range(settings.num_shards), 6542)]
        return Source(
            (data, len(names)), CLIMBMIX.revision, lambda _: split_by_file(fetch(CLIMBMIX, names), TEXT_COLUMN)
        )
    if data == "tinystories":
        names = list(TINYSTORIES.checksums)
        return Source(data, TINYSTORIES.revision, partial(_split_parquet, partial(fetch, TINYSTORIES, names)))
    return _local_source(Path(data), settings.text_column or TEXT_COLUMN, settings.cache)


def _split_parquet(files: Callable[[], list[Path]], scratch: Path) -> Split:
    return split_by_content(parquet_documents(files(), TEXT_COLUMN), scratch)


def _local_source(path: Path, column: str, cache: Path) -> Source:
    path = path.resolve()
    name = (str(path), column)
    if shards := _shards_in(path):
        outside = sorted({target for shard in shards if not (target := shard.resolve()).is_relative_to(path)})
        stamps = [(shard.name, stamp(shard.stat())) for shard in shards]
        return Source(name, stamps, lambda _: split_by_file(shards, column), (path, *outside))
    finder = Finder(path, cache)
    return Source(
        name,
        sorted(finder.stamps.items()),
        lambda scratch: split_by_content(own_documents(finder, column), scratch),
        (path, *sorted(finder.sources - {path})),
        OWN_SAMPLE_CHARS,
    )


def _shards_in(path: Path) -> list[Path]:
    """Its parquet files, if there are several and all are shards. shard_9 comes before shard_10."""
    files = list(path.glob("[!.]*.[pP][aA][rR][qQ][uU][eE][tT]"))
    if len(files) < 2 or not all(SHARD_NAME.fullmatch(file.name) for file in files):
        return []
    return sorted(files, key=lambda file: (len(file.name), file.name.lower()))
