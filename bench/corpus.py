"""Preparing and opening a user's own data: `python -m bench.corpus speed|open|memory [--text FOLDER]`."""

import argparse
import gzip
import itertools
import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.common import ROOT, report
from nightlab.corpus import build
from nightlab.corpus.builtin import frozen_builtin
from nightlab.corpus.cutting import cut_into_documents
from nightlab.corpus.split import parquet_documents
from nightlab.corpus.store import Corpus, open_corpus, unigram_counts
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.device import usable_cores
from nightlab.settings import Settings, load_settings

MB = 10**6


def texts(files: list[Path], size: int, length: int) -> Iterator[str]:
    """`size` bytes in pieces of up to `length` characters, numbered so that none is dropped as a duplicate."""
    rounds = (cut_into_documents(parquet_documents(files, "text"), length) for _ in itertools.count())
    for number, piece in enumerate(itertools.chain.from_iterable(rounds)):
        yield (text := f"{number} {piece}")
        if (size := size - len(text.encode())) <= 0:
            return


def write_text(files: list[Path], size: int, path: Path) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(texts(files, size, 2000))
    return path


def prepare(data: Path) -> tuple[Corpus, float]:
    """With the seconds that it took, apart from training the tokenizer."""
    train, training = build.train_tokenizer, []

    def timed(*arguments: Any) -> BytePairTokenizer:
        start = time.perf_counter()
        tokenizer = train(*arguments)
        training.append(time.perf_counter() - start)
        return tokenizer

    start = time.perf_counter()
    with patch.object(build, "train_tokenizer", timed):
        corpus = open_corpus(str(data), Settings.model_validate({"cache": data.with_name("cache")}))
    return corpus, time.perf_counter() - start - sum(training)


def training_bytes(corpus: Corpus) -> int:
    return int(unigram_counts(corpus.public) @ BytePairTokenizer.load(corpus.public).token_bytes())


def speed(files: list[Path], scratch: Path) -> list[bool]:
    with gzip.open(scratch / "rows.jsonl.gz", "wt", compresslevel=1) as rows:
        rows.writelines(json.dumps({"text": text}) + "\n" for text in texts(files, 150 * MB, 500))
    met = []
    for data in (write_text(files, 150 * MB, scratch / "one.txt"), scratch / "rows.jsonl.gz"):
        corpus, seconds = prepare(data)
        assert training_bytes(corpus) > 140 * MB
        met.append(report(f"{data.name}, MB/s on {usable_cores()} cores", [150 / seconds], least=15))
    return met


def opening(files: list[Path], scratch: Path) -> list[bool]:
    for number, text in enumerate(itertools.islice(texts(files, 100 * MB, 200), 100_000)):
        (folder := scratch / "many" / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(text, "utf-8")
    _, seconds = prepare(scratch / "many")
    report("preparing 100,000 files, s", [seconds])
    return [report("opening 100,000 files, s", [prepare(scratch / "many")[1] for _ in range(3)], most=1)]


def memory(files: list[Path], scratch: Path) -> list[bool]:
    data = write_text(files, 2000 * MB, scratch / "one.txt")
    assert training_bytes(prepare(data)[0]) > 1850 * MB
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        report("preparing 2 GB, peak MB", [peak / MB], most=2000),
        report("opening 2 GB, s", [prepare(data)[1] for _ in range(3)], most=1),
    ]


def main() -> None:
    parts = {"speed": speed, "open": opening, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--text", type=Path, help="a folder of parquet files to take the text from (default: builtin)")
    arguments = parser.parse_args()
    files = sorted(arguments.text.glob("*.parquet")) if arguments.text else [frozen_builtin(load_settings(ROOT).cache)]
    if not files:
        parser.error(f"{arguments.text} holds no parquet file")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all(parts[arguments.part](files, Path(scratch))))


if __name__ == "__main__":
    main()
