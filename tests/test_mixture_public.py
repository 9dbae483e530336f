"""Against a mock of the Hub. It holds the layouts that nightlab expects, and can't show that the real sets do."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from random import Random
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from nightlab.corpus.download import TINYSTORIES
from nightlab.errors import LabError
from nightlab.learner.mixture.build import build_mixture

COMMIT = "c" * 40
WIKIPEDIA = "wikimedia/wikipedia/20231101.en/train-00000-of-00041.parquet"
CHAT = "teknium/OpenHermes-2.5/default/train/0000.parquet"


def parquet(rows_in_group=100, **columns):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), sink, row_group_size=rows_in_group, write_statistics=False)
    return sink.getvalue()


def turns(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


FILES = {
    "karpathy/tinystories-gpt4-clean/tinystories_gpt4_clean.parquet": parquet(text=["Once upon a time.", None]),
    CHAT: parquet(conversations=[turns(("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"))]),
    "open-thoughts/OpenThoughts-114k/data/train-00000-of-00006.parquet": parquet(
        system=["Think."], conversations=[turns(("user", "Why?"), ("assistant", "Because."))]
    ),
    WIKIPEDIA: parquet(title=["Cat"], text=["猫 means cat."]),
    "wikimedia/wikipedia/20231101.de/train-00000-of-00020.parquet": parquet(text=["Katze"]),
    "Lichess/standard-chess-games/data/year=2014/month=01/train-00000-of-00001.parquet": parquet(
        movetext=["1. e4 e5 1-0", "1. d4 { [%eval 0.2] } 0-1"]
    ),
}


@pytest.fixture
def hub(monkeypatch):
    """`served` counts the bytes of files sent. Past `most`, it refuses."""
    state = SimpleNamespace(files=dict(FILES), served=0, most=10**9, revisions=set())

    def entries(repository):
        files = {name.removeprefix(f"{repository}/"): body for name, body in state.files.items() if repository in name}
        folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
        return [{"type": "file", "path": name, "size": len(body), "oid": "0"} for name, body in files.items()] + [
            {"type": "directory", "path": name, "oid": "0"} for name in folders
        ]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            owner, name, action, revision, *rest = map(unquote, url.path.partition("/datasets/")[2].split("/"))
            repository, path = f"{owner}/{name}", "/".join(rest)
            if not entries(repository) or state.served > state.most:
                self.send_error(403)
            elif action == "revision":
                self.reply(json.dumps({"id": repository, "sha": revision if len(revision) == 40 else COMMIT}).encode())
            elif action == "tree":
                is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
                under = [each for each in entries(repository) if each["path"].startswith(path and f"{path}/")]
                shown = [each for each in under if is_deep or each["path"].rpartition("/")[0] == path]
                self.reply(json.dumps(shown if under else {"error": "No such folder"}).encode(), 200 if under else 404)
            else:
                start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                state.served += end + 1 - start
                state.revisions.add(revision)
                self.reply(state.files[f"{repository}/{path}"][start : end + 1], 206)

        def reply(self, body, status=200):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # which would ask the real Hub
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield state
        server.shutdown()


def text_of(subject):
    return "".join(file.read_text("utf-8") for file in sorted(subject.iterdir()))


def test_the_public_sets_stand_beside_the_offline_ones_with_their_credits(hub, tmp_path):
    expected = {
        "stories": "Once upon a time.",
        "chat": "System: Be brief.\nUser: Hi\nAssistant: Hello",
        "reasoning": "User: Why?\nAssistant: Because.",
        "wikipedia": "猫 means cat.",
        "lichess": "1. e4 e5 1-0",
    }
    built = build_mixture(tmp_path, megabytes=0.01, public=True)
    assert list(built) == ["code", "prose", "arithmetic", "chess", *expected]
    assert {name: text_of(tmp_path / name).removesuffix("\n\n") for name in expected} == expected
    assert hub.revisions == {COMMIT, TINYSTORIES.revision}
    for name, line in zip(expected, (tmp_path / ".credits.txt").read_text().splitlines()[4:], strict=True):
        assert line.startswith(name) and "Licence: " in line and line[-41:-1] in hub.revisions


def articles(rows_in_group):
    dice = Random(0)
    return parquet(rows_in_group, text=[dice.randbytes(500).hex() for _ in range(20_000)])


@pytest.mark.parametrize(("rows_in_group", "most"), [(100, 0.6e6), (20_000, 4e6)])
def test_only_a_part_of_a_large_file_is_fetched(hub, tmp_path, rows_in_group, most):
    hub.files[WIKIPEDIA] = articles(rows_in_group)
    build_mixture(tmp_path, megabytes=0.3, subjects=["wikipedia"], public=True)
    assert 0.3e6 < hub.served < most < len(hub.files[WIKIPEDIA]) / 4


def test_the_seed_chooses_the_part(hub, tmp_path):
    hub.files[WIKIPEDIA] = articles(100)
    for name, seed in zip("abc", (0, 0, 1), strict=True):
        build_mixture(tmp_path / name, megabytes=0.01, seed=seed, subjects=["wikipedia"], public=True)
    a, b, c = (text_of(tmp_path / name / "wikipedia") for name in "abc")
    assert a == b != c


def test_a_download_that_breaks_off_leaves_the_finished_subjects_only(hub, tmp_path):
    hub.files[WIKIPEDIA], hub.most = articles(100), 500_000
    with pytest.raises(LabError, match=r"Can't download .*wikipedia.*403"):
        build_mixture(tmp_path, subjects=["chat", "wikipedia"], public=True)
    assert [each.name for each in tmp_path.iterdir() if each.is_dir()] == ["chat"]
    assert "wikipedia" not in (tmp_path / ".credits.txt").read_text()


@pytest.mark.parametrize(
    ("subject", "files", "message"),
    [
        ("wikipedia", {WIKIPEDIA.replace("20231101", "20260101"): b""}, "not laid out .* no file like 20231101"),
        ("wikipedia", {WIKIPEDIA: parquet(body=["a"])}, "not laid out .* no column named `text`. It has: body. Choose"),
        ("wikipedia", {WIKIPEDIA: parquet(text=[7])}, "not laid out .* `text` holds 7"),
        ("wikipedia", {WIKIPEDIA: parquet(text=[" "])}, "holds no text"),
        ("wikipedia", {WIKIPEDIA: b"not a table"}, "Can't read text from wikimedia"),
        ("wikipedia", {}, "Can't download wikimedia/wikipedia"),
        ("chat", {CHAT: parquet(conversations=["Hi"])}, "not laid out .* holds 'Hi'"),
        ("chat", {CHAT: parquet(conversations=[[{"role": "user", "content": "Hi"}]])}, "not laid out .*'role'"),
    ],
    ids=["moved", "renamed", "numbers", "blank", "damaged", "gone", "flat", "other fields"],
)
def test_a_changed_layout_is_named(hub, tmp_path, subject, files, message):
    hub.files = files
    with pytest.raises(LabError, match=message):
        build_mixture(tmp_path, subjects=[subject], public=True)
    assert not [each for each in tmp_path.iterdir() if each.is_dir()]
