import hashlib
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from conftest import ROOT, arena_with, documents, write_shards

from nightlab.corpus.download import CLIMBMIX, TINYSTORIES, Dataset, download
from nightlab.corpus.store import unigram_counts
from nightlab.errors import LabError

DATASET = Dataset("some/data", "a" * 40, {})
CONTENT = bytes(range(256)) * 100_000  # over two of the client's chunks


@pytest.fixture
def hub(monkeypatch):
    """A mirror on loopback. `cuts` holds the byte counts after which the next replies break off."""
    state = SimpleNamespace(files={"f.parquet": CONTENT}, served={}, cuts=[], requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            if name not in state.files:
                self.send_error(404)
                return None
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            body = state.served.get(name, state.files[name])[start:]
            self.send_response(206 if start else 200)
            self.send_header("ETag", f'"{hashlib.sha256(state.files[name]).hexdigest()}"')
            self.send_header("X-Repo-Commit", self.path.split("/")[-2])
            self.send_header("Content-Length", str(len(body)))
            if start:
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{start + len(body)}")
            self.end_headers()
            return start, body

        def do_GET(self):
            start, body = self.do_HEAD()
            state.requests.append((self.path, start))
            self.wfile.write(body[: state.cuts.pop(0)] if state.cuts else body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield state
        server.shutdown()


def fetch(cache, dataset=DATASET):
    return download(dataset, ["f.parquet"], cache, 2)[0]


def test_a_cut_off_download_resumes(hub, tmp_path):
    hub.cuts = [15_000_000]
    assert fetch(tmp_path).read_bytes() == CONTENT
    (path, first), (_, second) = hub.requests
    assert path == f"/datasets/some/data/resolve/{'a' * 40}/f.parquet"
    assert first == 0 < second <= 15_000_000


@pytest.mark.parametrize(("left", "starts"), [(CONTENT[:1000], [1000]), (b"junk", [4, 0])], ids=["sound", "damaged"])
def test_what_an_earlier_process_left_is_resumed_if_it_is_sound(hub, tmp_path, left, starts):
    folder = tmp_path / "downloads" / DATASET.revision
    folder.mkdir(parents=True)
    (folder / "f.partial").write_bytes(left)
    assert fetch(tmp_path).read_bytes() == CONTENT
    assert [start for _, start in hub.requests] == starts


def test_a_whole_file_is_fetched_again_only_once_damaged(hub, tmp_path):
    fetch(tmp_path)
    file = fetch(tmp_path)
    assert len(hub.requests) == 1
    file.write_bytes(CONTENT[:-1])
    assert fetch(tmp_path).read_bytes() == CONTENT


def test_wrong_bytes_are_refused(hub, tmp_path):
    with pytest.raises(LabError, match="arrived damaged"):
        fetch(tmp_path, Dataset("some/data", "a" * 40, {"f.parquet": "0" * 64}))
    hub.served["f.parquet"] = CONTENT[::-1]
    with pytest.raises(LabError, match="arrived damaged"):
        fetch(tmp_path)
    assert not list(tmp_path.rglob("f.*"))


def test_a_missing_file_is_an_error_and_not_other_data(hub, tmp_path):
    with pytest.raises(LabError, match=r"Can't download .*shard_00000"):
        arena_with(data="climbmix", num_shards=1, cache=tmp_path)


def test_the_named_corpora_come_from_their_pinned_revisions(hub, tmp_path, monkeypatch):
    shards = sorted(write_shards(tmp_path / "source", documents(200), documents(9, seed=1)).iterdir())
    train, held = (shard.read_bytes() for shard in shards)
    hub.files = {"shard_00000.parquet": train, "shard_06542.parquet": held, "tinystories_gpt4_clean.parquet": train}
    for dataset in (CLIMBMIX, TINYSTORIES):
        (name,) = dataset.checksums
        monkeypatch.setitem(dataset.checksums, name, hashlib.sha256(hub.files[name]).hexdigest())
    climbmix = arena_with(data="climbmix", num_shards=1, cache=tmp_path).corpus
    stories = arena_with(data="tinystories", cache=tmp_path).corpus
    assert unigram_counts(climbmix.public)[-4] == 200  # one BOS for each document
    assert 170 < unigram_counts(stories.public)[-4] < 200
    assert {path.split("/")[-2] for path, _ in hub.requests} == {CLIMBMIX.revision, TINYSTORIES.revision}


def test_prepare_runs_as_a_script():
    def prepare(*arguments):
        return subprocess.run([sys.executable, ROOT / "prepare.py", *arguments], capture_output=True, text=True)

    assert "training tokens" in prepare().stdout
    refused = prepare("--num-shards", "0")
    assert refused.returncode == 2
    assert refused.stderr == "error: --num-shards is 0: input should be greater than or equal to 1.\n"
