"""Files on the Hugging Face Hub, or at HF_ENDPOINT: downloaded whole and verified, or read in part where they are."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO, cast

from filelock import FileLock

from nightlab.errors import LabError
from nightlab.files import sha256_of, write_atomically


@dataclass(frozen=True)
class Dataset:
    repository: str
    revision: str
    checksums: Mapping[str, str]  # other files are checked against the Hub's SHA-256 for this revision


CLIMBMIX = Dataset(
    "karpathy/climbmix-400b-shuffle",
    "915333b4f8b8684f39aeaafea600fea6f43fb703",
    {"shard_06542.parquet": "769fe59d108dfd2cfa186c63173b83fbfb90a7adb3519519ba6eaa6ca9889f94"},
)
TINYSTORIES = Dataset(
    "karpathy/tinystories-gpt4-clean",
    "0397e27157956705a0260709da3095bb9c43d6a7",
    {"tinystories_gpt4_clean.parquet": "8bacd849e57784e06ebaaab3ef7b01077ca2d9d27ce7d95f2fbe465f1483548b"},
)


def download(dataset: Dataset, names: Sequence[str], cache: Path, workers: int) -> list[Path]:
    folder = cache / "downloads" / dataset.revision
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"), ThreadPool(workers) as pool:  # its threads, being daemons, don't delay Ctrl-C
        return list(pool.imap(lambda name: _fetch(dataset, folder / name), names))


def _fetch(dataset: Dataset, file: Path) -> Path:
    # hf_hub_download throws a partial file away, so it would restart after an interruption.
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import http_get

    receipt, partial = file.with_suffix(".sha256"), file.with_suffix(".partial")
    if file.exists() and receipt.exists() and receipt.read_bytes() == sha256_of(file).encode():
        return file
    url = hf_hub_url(
        dataset.repository, file.name, repo_type="dataset", revision=dataset.revision, endpoint=_endpoint()
    )
    with _reaching(url):
        remote = get_hf_file_metadata(url)
        expected = dataset.checksums.get(file.name, remote.etag)
        # A resumed file that turns out damaged gets one more try, from its first byte.
        for _ in range(2 if partial.exists() else 1):
            with partial.open("ab") as sink:
                if sink.tell() < (remote.size or 1):
                    http_get(url, sink, resume_size=sink.tell(), expected_size=remote.size)
            if (digest := sha256_of(partial)) == expected:
                write_atomically(receipt, digest.encode())
                return partial.replace(file)
            partial.unlink()
    raise LabError(f"{url} arrived damaged: its SHA-256 is {digest}, not {expected}. It was deleted.")


def find_remote(repository: str, revision: str, pattern: str) -> tuple[Dataset, list[str]]:
    """The data set, pinned to the commit that `revision` names now, and its files that match the glob."""
    from huggingface_hub import HfApi, HfFileSystem

    with _reaching(repository):
        commit = HfApi(_endpoint()).dataset_info(repository, revision=revision, expand=["sha"]).sha
        dataset = Dataset(repository, str(commit), {})
        found = HfFileSystem(endpoint=_endpoint()).glob(_root(dataset) + pattern)
        return dataset, sorted(name.removeprefix(_root(dataset)) for name in found)


@contextmanager
def open_remote(dataset: Dataset, name: str) -> Iterator[BinaryIO]:
    """Each read fetches just the bytes that it asks for, so no checksum can be verified."""
    from huggingface_hub import HfFileSystem

    hub, path = HfFileSystem(endpoint=_endpoint()), _root(dataset) + name
    with _reaching(path), hub.open(path, "rb", cache_type="none") as file:
        yield cast(BinaryIO, file)


def _root(dataset: Dataset) -> str:
    return f"datasets/{dataset.repository}@{dataset.revision}/"


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


@contextmanager
def _reaching(place: str) -> Iterator[None]:
    try:
        yield
    except LabError:
        raise
    except Exception as error:  # the Hub client's errors share no narrower base
        raise LabError(
            f"Can't download {place}: {error}\nRun the command again to resume, set HF_ENDPOINT to a mirror, "
            "or choose data that needs no download."
        ) from None
