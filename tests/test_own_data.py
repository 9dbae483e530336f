import csv
import gzip
import io
import itertools
import json
import os
import pty
import random
import shutil
import subprocess
import sys
import time

import pyarrow
import pyarrow.parquet
import pytest
from conftest import ROOT, write_shards
from hypothesis import given
from hypothesis import strategies as st
from test_corpus import splits

from nightlab.corpus import build, cache, finding, split, tables
from nightlab.corpus.cutting import cut_into_documents
from nightlab.corpus.finding import Finder
from nightlab.corpus.reading import own_documents
from nightlab.corpus.store import open_corpus, repetition_note, unigram_counts
from nightlab.decoding import SAMPLE_BYTES
from nightlab.errors import LabError
from nightlab.settings import Settings

TEXTS = [f'Café {number}, "naïve"; it costs €{number * 7}.\n\tThe end |' for number in range(60)]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(path, column="text"):
    return [text for text in own_documents(Finder(path, path.parent / "cache"), column) if text]


def found(path, cache=None):
    finder = Finder(path, cache or path.parent / "cache")
    return [file.path.name for file in finder.text_files()], dict(finder.skipped)


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), content := io.BytesIO(), row_group_size=25)
    return content.getvalue()


@pytest.fixture
def prepare(tmp_path):
    return lambda data, **more: open_corpus(str(data), Settings(cache=tmp_path / "cache", vocabulary=270, **more))


def test_format_encoding_line_ends_names_and_order_make_no_difference(tmp_path, prepare):
    table = as_csv([("id", "text"), *enumerate(TEXTS)])
    lines = "".join(json.dumps({"Text": text}, ensure_ascii=False) + "\n\n" for text in reversed(TEXTS))
    encodings = itertools.cycle(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
    ends = itertools.cycle(["\n", "\r\n", "\r"])
    forms = [
        {f"{at % 7}/{-at}.md": text.replace("\n", next(ends)).encode(next(encodings)) for at, text in enumerate(TEXTS)},
        {f"{at}.py.gz": gzip.compress(text.encode()) for at, text in enumerate(TEXTS * 2)},
        {"a.CSV": table.replace("\n", "\r\n").encode("cp1252")},
        {"a.tsv.gz": gzip.compress(as_csv([["text"], *zip(TEXTS)], delimiter="\t").encode("utf-16"))},
        {"a.jsonl": ("\ufeff" + lines).encode("utf-16-be")},
        {"c4.0001.json.gz": gzip.compress(lines.encode())},
        {"a.parquet.gz": gzip.compress(as_parquet(text=[None, *(text.replace("\n", "\r\n") for text in TEXTS)]))},
    ]
    corpora = [prepare(write(tmp_path / str(index), files)) for index, files in enumerate(forms)]
    assert len({corpus.digest for corpus in corpora}) == 1
    assert sorted(itertools.chain(*splits(corpora[0]))) == sorted(TEXTS)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1))
def test_valid_utf8_is_read_as_it_is(tmp_path_factory, text):
    for each in (text, "# coding: cp1252\n" + text):
        assert read(write(tmp_path_factory.mktemp("any"), {"a": each}) / "a") == [each]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_cut_by_the_sample_is_still_text(tmp_path, encoding, shift):
    text = "a" * shift + "🙂" * SAMPLE_BYTES
    assert "".join(read(write(tmp_path, {"a.txt": text.encode(encoding)}))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("place", [SAMPLE_BYTES - 1, 2 * SAMPLE_BYTES - 1, 5 * SAMPLE_BYTES])
def test_an_accent_far_into_a_file_decides_its_encoding(tmp_path, encoding, place, capsys):
    text = "a" * place + "é" + "b" * 3 * SAMPLE_BYTES
    assert "".join(read(write(tmp_path, {"a.txt": text.encode(encoding)}))) == text
    assert ("Windows-1252" in capsys.readouterr().err) == (encoding == "cp1252")


@given(st.lists(st.text(alphabet="ab \n", max_size=40)), st.integers(2, 12))
def test_documents_join_to_give_the_text_however_it_arrives(blocks, limit):
    documents = list(cut_into_documents(blocks, limit))
    assert "".join(documents) == "".join(blocks)
    assert documents == list(cut_into_documents(["".join(blocks)], limit))
    assert all(0 < len(document) <= limit for document in documents)


@pytest.mark.parametrize("paragraphs", [250, 5000])
def test_one_file_is_cut_at_paragraphs_and_fills_every_split(tmp_path, prepare, paragraphs):
    book = [f"Paragraph {number} begins.\n{'It goes on. ' * 6}\n\n" for number in range(paragraphs)]
    sides = splits(prepare(write(tmp_path, {"book.txt": "".join(book)}) / "book.txt"))
    assert all(sides)
    assert sorted(part + "\n\n" for text in itertools.chain(*sides) for part in text.split("\n\n")[:-1]) == sorted(book)


def test_sorting_through_the_disk_gives_the_same_split(tmp_path_factory, monkeypatch):
    def sides(documents):
        result = split.split_by_content(documents, tmp_path_factory.mktemp("scratch"))
        return list(result.training()), list(result.held_out())

    documents = [f"document {number}" for number in range(1000)]
    training, held_out = sides(documents)
    monkeypatch.setattr(split, "BUFFER_BYTES", 30_000)
    assert sides([*documents[::-1], " \n", *documents]) == (training, held_out)
    assert sorted(training + held_out) == sorted(documents)
    assert 30 < len(held_out) < 70


def test_the_tokenizers_sample_ends_early_on_wide_characters(monkeypatch):
    monkeypatch.setattr(build, "TASK_CHARS", 100)
    monkeypatch.setattr(build, "SAMPLE_EXTRA_BYTES", 200)
    for first, tokens in (("a" * 100, 1), ("猫" * 100, 4)):
        documents = [first, "zqzq\n" * 99]
        tokenizer = build.train_tokenizer(split.Split(documents.__iter__, documents.__iter__, 0), 1000, 300)
        assert len(tokenizer.encode("zqzq")) == tokens


def test_the_name_of_a_special_token_and_half_a_character_stay_text(tmp_path, prepare):
    texts = [*TEXTS, "a <|reserved_0|> b", "cut \ud83d"]
    corpus = prepare(write(tmp_path / "data", {"a.jsonl": "\n".join(map(json.dumps, texts))}))
    assert sorted(itertools.chain(*splits(corpus))) == sorted([*texts[:-1], "cut ?"])


def test_what_is_not_text_is_skipped_and_counted(tmp_path, capsys):
    files = {"a.txt": "text " * 9, "sub/b.c": "code", "x.png": random.Random(0).randbytes(999), "zeros": bytes(9)}
    files |= {".gitignore": "*.log\nbuild/\n", "sub/c.log": "x", "build/d.txt": "x", ".git/config": "", ".env": "KEY"}
    files |= {".nightlab/log": "x", "cache/e.txt": "x", "lab/lab.yaml": "", "lab/train.py": "x", "n.csv": "x,y\n1,2"}
    data = write(tmp_path / "data", files)
    os.mkfifo(data / "pipe")
    (data / "gone").symlink_to("nowhere")
    assert list(own_documents(Finder(data, data / "cache"), "text")) == ["text " * 9, "code"]
    assert capsys.readouterr().err.splitlines() == [
        "Read 2 files. Skipped: 2 binary, 1 broken link, 2 git-ignored, 4 hidden, 3 nightlab's own, "
        "1 not a regular file, 1 without the text column.",
        f"{data}/n.csv has no column named `text`. It has: x, y. Name one in `text_column`.",
    ]
    for own in (data / "cache", data / ".nightlab"):
        with pytest.raises(LabError, match="its own files"):
            Finder(own, data / "cache")


@pytest.mark.parametrize("rules", ["data/", "/data", "data/*\n!data/.keep", "*.txt\n*.tmp", "*.tmp"])
def test_data_that_the_lab_keeps_out_of_git_is_read(tmp_path, rules):
    write(tmp_path, {".gitignore": rules, "data/a.txt": "a", "data/sub/b.txt": "b", "data/.keep": ""})
    git(tmp_path, "init")
    assert found(tmp_path / "data")[0] == ["a.txt", "b.txt"]


def test_each_repository_ignores_by_its_own_rules(tmp_path):
    files = {".gitignore": "*.log", "data/a.txt": "", "data/b.log": "", "data/tracked.log": ""}
    write(tmp_path, files | {"data/z/.gitignore": "*.txt", "data/z/c.txt": "", "data/z/d.log": ""})
    git(tmp_path, "init")
    git(tmp_path, "add", "-f", "data/tracked.log")
    git(tmp_path / "data/z", "init")
    assert found(tmp_path / "data") == (["a.txt", "tracked.log", "d.log"], {"git-ignored": 2, "hidden": 2})
    write(tmp_path, {".gitignore": "data", "data/.gitignore": "a.*"})
    assert found(tmp_path / "data")[0] == ["b.log", "tracked.log", "d.log"]
    write(tmp_path, {"data/.gitignore": "*"})
    assert found(tmp_path / "data")[0] == ["a.txt", "b.log", "tracked.log", "d.log"]


def test_sources_are_the_data_and_whatever_its_links_lead_to(tmp_path, prepare):
    write(tmp_path, {"data/sub/a.txt": "a", "far/b.txt": "b", "c.txt": "c", "d.txt": "d"})
    links = {
        "data/far": "far",
        "data/c": "c.txt",
        "far/d": "d.txt",
        "far/loop": "far",
        "data/up": ".",
        "data/in": "data/sub",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    corpus = prepare(tmp_path / "data")
    assert corpus.sources == tuple(tmp_path / name for name in ("data", "c.txt", "d.txt", "far"))
    assert sorted(itertools.chain(*splits(corpus))) == list("abcd")
    shards = write_shards(tmp_path / "shards", TEXTS[:50], TEXTS[50:])
    (shards / "shard_00001.parquet").rename(tmp_path / "blob")
    (shards / "shard_00001.parquet").symlink_to(tmp_path / "blob")
    assert prepare(shards).sources == (shards, tmp_path / "blob")


@pytest.mark.parametrize(
    "table",
    [
        'id;TEXT \n1;a, b\n\n;\n2;"c ""d"""\n',
        'Text\n\nid|Text\n1|a, b\nid|Text\n2|"c ""d"""',
        'sep=;\nMy export;;\n;;\nid;text;\n1;a, b;\n2;"c ""d""";;\n',
        'id, text\n1, "a, b"\n2, c "d"\n',
        'Stories\ntext\na, b\n"c ""d"""\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, table):
    assert read(write(tmp_path, {"a.csv": table})) == ["a, b", 'c "d"']


@pytest.mark.parametrize(
    "table",
    [
        [("", "type", "text"), (0, "text", "hello"), (1, "text", "there")],
        [("id", "text"), (1, "class A:\n    def f(self, text, n):\n        pass"), (2, "a\n| a | text | b |\nb")],
        [("text",), ("class A:\n    def f(self, text, n):\n        pass",), ("b",)],
    ],
)
def test_a_row_that_holds_the_column_s_name_is_no_header(tmp_path, table):
    assert read(write(tmp_path, {"a.csv": as_csv(table)})) == [row[-1] for row in table[1:]]


def test_a_stray_nul_does_not_make_a_table_binary(tmp_path):
    assert read(write(tmp_path, {"a.csv": as_csv(zip(["text", "a\0", *TEXTS]))})) == ["a\0", *TEXTS]


def test_the_text_column_is_a_setting(tmp_path, prepare):
    files = {"a.csv": "text,Main Body\nx,a", "b.jsonl": '{"main_body": "b"}', "c.parquet": as_parquet(MAIN_BODY=["c"])}
    data = write(tmp_path / "data", files)
    assert sorted(itertools.chain(*splits(prepare(data, text_column="main body")))) == list("abc")
    with pytest.raises(LabError, match="no column named `text`"):
        prepare(data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,kind,body\n1,text,hello\n", "no column named `text`. It has: id, kind, body"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3: the row has 3 cells"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"never closed\n3,c\n', "line 4: unexpected end"),
        ("a.csv", "text,text\na,b\n", "more than one column"),
        ("a.csv", "text\n" + "a" * 20_001, "line 2 is longer than 20,000"),
        ("a.csv", 'text\n"' + "a\n" * 20_001, "line 2: field larger"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: `text` must be a string"),
        ("a.jsonl", '{"body": "a"}', "It has: body"),
        ("a.jsonl", "[" * 19_000, "nested too deeply"),
        ("a.parquet", as_parquet(text=["a" * 20_001]), "over 20,000 characters"),
        ("a.parquet", as_parquet(text=[["a"]]), "Can't read text"),
        ("a.txt", "no mark".encode("utf-16-le"), "holds no text.*1 binary"),
        ("a.txt.gz", gzip.compress(b"some text")[:-6], "Can't read"),
        ("a.txt", "é".encode() * 2 * SAMPLE_BYTES + b"\xe9 ", "mixes encodings"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(tables, "MAX_CELL_CHARS", 20_000)
    with pytest.raises(LabError, match=f"{name}.*{message}|{message}.*{name}"):
        read(write(tmp_path, {name: content}) / name)


def test_folders_past_the_limits_are_refused(tmp_path, monkeypatch):
    with pytest.raises(LabError, match="100 deep"):
        found(write(tmp_path / "deep", {"d/" * 101 + "a": "a"}))
    monkeypatch.setattr(finding, "MAX_FILES", 2)
    with pytest.raises(LabError, match="limit of 2 files"):
        found(write(tmp_path / "wide", dict.fromkeys("abc", "a")))


def test_any_change_is_noticed_and_only_copies_in_use_are_kept(tmp_path, prepare):
    data = write(tmp_path / "data", {f"{number}.txt": text for number, text in enumerate(TEXTS)})
    in_use, before = prepare(data), (data / "0.txt").stat()
    digests = [in_use.digest]
    write(data, {"0.txt": TEXTS[0].replace("end", "fin")})
    os.utime(data / "0.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    digests.append(prepare(data).digest)
    digests.append(prepare(write(data, {"new/a.txt": "more"})).digest)
    shutil.rmtree(data / "new")
    (data / "1.txt").unlink()
    latest = prepare(data)
    assert len({*digests, latest.digest}) == 4
    assert {path for path in latest.folder.parent.iterdir() if path.is_dir()} == {in_use.folder, latest.folder}
    del in_use
    prepare(data)
    assert {path.stem for path in latest.folder.parent.glob("*-*-*")} == {latest.folder.name}


def test_opening_again_reads_neither_the_text_nor_the_tokens(tmp_path, prepare, monkeypatch):
    data = write(tmp_path / "data", {"a.parquet": as_parquet(text=TEXTS)})
    digest = prepare(data).digest
    time.sleep(0.02)  # past a tick of the file system's clock
    prepare(data)
    monkeypatch.setattr(cache, "sha256_of", pytest.fail)
    monkeypatch.setattr(Finder, "text_files", pytest.fail)
    assert prepare(data).digest == digest


def test_many_passes_over_a_corpus_are_pointed_out(arena):
    size = int(unigram_counts(arena.corpus.public).sum())
    assert repetition_note(arena.corpus, 2 * size) == ""
    assert f"{size:,} training tokens 3.0 times" in repetition_note(arena.corpus, 3 * size)


def test_progress_is_shown_only_in_a_terminal(tmp_path, prepare, capsys):
    data = write(tmp_path / "data", {"a.parquet": as_parquet(text=TEXTS)})
    prepare(data)
    assert capsys.readouterr() == ("", "Read 1 file.\nTraining the tokenizer.\nTokenising the text.\n")
    screen, terminal = pty.openpty()
    command = [sys.executable, ROOT / "prepare.py", "--data", data, "--cache", tmp_path / "other"]
    subprocess.run(command, stderr=terminal, stdout=subprocess.PIPE, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(screen, 2**16)
    os.close(screen)
    os.close(terminal)
    assert b"Reading" in shown
    assert b"100%" in shown
