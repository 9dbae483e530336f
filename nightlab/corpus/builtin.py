"""The `builtin` corpus: the Python source that is installed, frozen at first use."""

import hashlib
import os
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from nightlab.corpus.cache import cached_folder
from nightlab.corpus.cutting import cut_at_lines

PASSAGE_CHARS = 16_384  # longer files are cut, or one generated module would fill the validation split
MAX_FILE_BYTES = 2**20  # beyond this, Python files are generated tables


def frozen_builtin(cache: Path) -> Path:
    folder = cache / "builtin"
    cached_folder(folder, _freeze)
    return folder / "source.parquet"


def _freeze(folder: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    passages = {passage for text in read_source(installed_files()) for passage in cut_at_lines(text, PASSAGE_CHARS)}
    shuffled = sorted(passages, key=lambda passage: hashlib.sha256(passage.encode()).digest())
    table = pyarrow.table({"text": pyarrow.array(shuffled, pyarrow.large_string())})
    pyarrow.parquet.write_table(table, folder / "source.parquet", row_group_size=1024, compression="zstd")


def installed_files() -> Iterator[Path]:
    for root in {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}:
        for parent, folders, names in os.walk(root):
            folders[:] = set(folders) - {"site-packages", "dist-packages", "__pycache__", "nightlab"}
            yield from (Path(parent, name) for name in names if name.endswith(".py"))


def read_source(files: Iterable[Path]) -> Iterator[str]:
    for file in files:
        try:
            if file.stat().st_size <= MAX_FILE_BYTES:
                yield file.read_text("utf-8")
        except (OSError, UnicodeDecodeError):  # the standard library's tests hold broken files
            continue
