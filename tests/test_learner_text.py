import gzip
import random

import numpy as np
import pytest
from conftest import write_shards
from hypothesis import given
from hypothesis import strategies as st
from learners import put, sums, words

from nightlab.errors import LabError
from nightlab.learner import subjects
from nightlab.learner.learner import first_state
from nightlab.learner.memory import Memory
from nightlab.learner.passages import LONGEST, SHORTEST, START, Passages, cut
from nightlab.learner.recipe import PRESETS
from nightlab.learner.stream import Stream
from nightlab.learner.syllabus import Syllabus

SMALL = PRESETS["small"]


def gathered(tmp_path, *paths):
    return {name: b"".join(text) for name, text in subjects.gather(paths, tmp_path / "cache").items()}


def passages(text):
    return Passages.of(cut([text]))


def syllabus_of(texts, memory=None, held_out=None, recipe=SMALL):
    texts, held_out = ({name: passages(text) for name, text in each.items()} for each in (texts, held_out or {}))
    return Syllabus.of(texts, held_out, memory or Memory(), recipe.reservoir, memory.reservoir if memory else ())


def finished(syllabus):
    return syllabus.memory_after({name: len(text) for name, text in syllabus.fresh.items()})


@given(st.lists(st.integers(0, 30_000), max_size=6), st.sampled_from([sums(30_000), b"a" * 30_000, b" " * 30_000]))
def test_passages_join_to_the_text_wherever_its_blocks_end(ends, text):
    edges = [0, *sorted(ends), len(text)]
    pieces = list(cut(text[start:end] for start, end in zip(edges, edges[1:], strict=False)))  # noqa: RUF007
    assert pieces == list(cut([text])) and b"".join(pieces) == text
    assert all(SHORTEST <= len(each) <= LONGEST for each in pieces[:-1])


def test_an_edit_changes_few_passages():
    text = sums(200_000)
    before, after = set(cut([text])), set(cut([text[:1000] + b"An inserted line.\n" + text[1000:]]))
    assert len(before) > 60 and len(after - before) <= 3


@given(st.lists(st.binary(min_size=1, max_size=9), min_size=1, max_size=5), st.integers(-1, 99), st.integers(0, 99))
def test_symbols_go_round_with_a_start_before_each_text(texts, start, count):
    whole = [symbol for text in texts for symbol in (START, *text)]
    assert Passages.of(texts).symbols(start, count).tolist() == [
        whole[(start + at) % len(whole)] for at in range(count)
    ]


def test_each_subfolder_is_a_subject_and_so_are_the_loose_files(tmp_path):
    files = {
        "Code/a.py": b"A",
        "Code/deep/b.py": b"B",
        "x.txt": b"X",
        "y.md": b"Y",
        "chess/1.pgn.gz": gzip.compress(b"e4"),
    }
    notes = put(tmp_path / "notes", files | {"pic/p.txt": b"\0\1\2\0" * 99, ".env": b"KEY", "empty/e.txt": b""})
    put(tmp_path, {"diary.txt": b"D"})
    write_shards(notes / "table", ["one", "two"])
    assert gathered(tmp_path, notes, tmp_path / "diary.txt", notes / "x.txt") == {
        **{"code": b"AB", "notes": b"XY", "chess": b"e4"},
        **{"diary": b"D", "table": b"onetwo"},
    }


@pytest.mark.parametrize(
    ("encoding", "wanted"), [("utf-8", "utf-8"), ("cp1252", "cp1252"), ("utf-16", "utf-8"), ("utf-32", "utf-8")]
)
def test_bytes_are_read_as_they_are_and_utf_16_as_utf_8(tmp_path, encoding, wanted):
    text = "Ein naïver Bär,\r\nsagt er.\r" * 60_000
    put(tmp_path, {"a.txt": text.encode(encoding)})
    assert gathered(tmp_path, tmp_path / "a.txt") == {"a": text.encode(wanted)}


def test_text_in_any_encoding_is_read_and_linked_subfolders_are_subjects(tmp_path):
    texts = {
        "japanese": "吾輩は猫である。\n".encode("shift_jis") * 99,
        "russian": "ясно, что\n".encode() * 99 + b"\xff",
    }
    (mix := tmp_path / "mix").mkdir()
    for name, text in texts.items():
        (mix / name).symlink_to(put(tmp_path / f"elsewhere {name}", {"a": text, "b": random.Random(0).randbytes(999)}))
    assert gathered(tmp_path, mix) == texts


def test_no_text_and_too_many_subjects_are_errors(tmp_path, monkeypatch):
    with pytest.raises(LabError, match=r"no text in .* Skipped: 1 binary"):
        gathered(tmp_path, put(tmp_path / "a", {"b": b"\0" * 99}))
    monkeypatch.setattr(subjects, "MAX_SUBJECTS", 2)
    with pytest.raises(LabError, match="over 2 subjects"):
        gathered(tmp_path, put(tmp_path / "c", {f"{name}/f": b"text" for name in "xyz"}))


@given(st.integers(65, 60_000), st.integers(0, 9))
def test_a_subject_is_split_into_what_is_read_and_what_is_held_out(size, seed):
    text = sums(size, seed)
    syllabus = syllabus_of({"a": text})
    fresh, held_out = list(syllabus.fresh["a"]), list(syllabus.given["a"])
    assert sum(map(len, fresh + held_out)) == size and all(each in text for each in fresh + held_out)
    assert size // 16 <= sum(map(len, held_out)) <= (size + 99) / 8 and not set(fresh) & set(held_out)


def test_held_out_text_is_never_read_under_another_name_or_after_an_edit():
    text = sums(300_000)
    first = syllabus_of({"a": text})
    later = syllabus_of({"moved": b"A new first line.\n" + text + words(100_000), "copy": text}, finished(first))
    assert len(held_out := set(first.given["a"])) > 3
    assert not held_out & {each for fresh in later.fresh.values() for each in fresh}
    assert not set(later.given["moved"]) & set(first.fresh["a"])


@pytest.mark.parametrize(("text", "cause"), [(b"hi", "too little text"), (b"a" * 4096 * 200, "all of this text")])
def test_text_that_cannot_be_split_is_an_error(text, cause):
    with pytest.raises(LabError, match=cause):
        syllabus_of({"a": text})


def test_given_held_out_text_is_matched_by_name_or_stands_for_all():
    texts, memory = {"a": sums(9000), "b": words(9000)}, finished(syllabus_of({"old": sums(9000, 7)}))
    named = syllabus_of(texts, memory, {"a": sums(500, 1), "old": sums(500, 2)})
    assert (list(named.given["a"]), list(named.known["old"])) == ([sums(500, 1)], [sums(500, 2)])
    assert list(named.given) == ["a", "b"] and b"".join(named.fresh["a"]) == texts["a"]
    other = syllabus_of(texts, memory, {"val": sums(500, 1)})
    assert list(other.given) == ["val"] and b"".join(other.fresh["b"]) == texts["b"]


@given(st.integers(100, 9000), st.integers(1, 9000), st.booleans())
def test_a_short_subject_that_grows_keeps_read_and_held_out_text_apart(size, more, is_appended):
    text, added = random.Random(size).randbytes(size), random.Random(-more - 10**6).randbytes(more)
    first = syllabus_of({"a": text})
    assert syllabus_of({"a": text}, finished(first)).digest == first.digest
    grown = passages(text + added) if is_appended else Passages.of([*cut([text]), *cut([added])])
    later = Syllabus.of({"a": grown}, {}, finished(first), 2**20, ["a"])
    assert not any(each in passage for each in first.given["a"] for passage in later.fresh["a"])


def test_a_grown_subject_is_the_same_job_when_its_read_resumes():
    old, added = (random.Random(seed).randbytes(600_000) for seed in (1, 2))
    first = syllabus_of({"a": old})
    grown = syllabus_of({"a": old + added}, finished(first))
    assert syllabus_of({"a": old + added}, grown.memory_after({"a": 50_000})).digest == grown.digest
    assert set() < set(grown.known["a"]) < set(first.given["a"]) and not set(grown.known["a"]) & set(grown.fresh["a"])


def test_text_that_has_all_been_read_is_named_as_such():
    first = syllabus_of({"notes": sums(50_000)})
    with pytest.raises(LabError, match="read all of this text before"):
        Syllabus.of({"one": Passages.of(list(first.fresh["notes"])[:3])}, {}, finished(first), 2**20, ["notes"])


def test_all_of_a_named_held_out_text_stays_unread_and_a_repeat_is_the_same_job():
    texts, held_out = {"a": sums(50_000), "val": words(200_000)}, {"other": words(200_000)}
    first = syllabus_of(texts, None, held_out)
    again = syllabus_of(texts, finished(first), held_out)
    assert list(first.fresh) == ["a"] and list(again.given) == ["other"] and again.digest == first.digest


def test_small_subjects_leave_the_reservoir_to_the_large():
    recipe, notes = SMALL.changed(reservoir=60_000), {str(seed): sums(150, seed) for seed in range(100)}
    memory = finished(syllabus_of({"old": words(40_000)}, recipe=recipe))
    assert list(finished(syllabus_of(notes, memory, recipe=recipe)).reservoir["old"]) == list(memory.reservoir["old"])


def test_the_reservoir_is_bounded_shared_evenly_and_holds_only_what_was_read():
    memory, recipe = Memory(), SMALL.changed(reservoir=60_000)
    for seed, name in enumerate("abc"):
        syllabus = syllabus_of({name: sums(100_000, seed)}, memory, recipe=recipe)
        assert all(each in sums(100_000, seed)[:20_000] for each in syllabus.memory_after({name: 9000}).reservoir[name])
        memory = finished(syllabus)
    assert all(20_000 <= len(each) < 20_100 + LONGEST for each in memory.reservoir.values())


def stretches(syllabus, passes=1, recipe=SMALL):
    stream = Stream(first_state(recipe, "small", 0), syllabus.fresh, syllabus.replay, passes, syllabus.digest)
    while stream.done < stream.length:
        yield stream.take(1024)


def test_subjects_take_turns_end_together_and_are_read_whole():
    syllabus = syllabus_of({"long": sums(90_000), "short": words(30_000)})
    taken = list(stretches(syllabus, passes=2))
    for name, text in syllabus.fresh.items():
        read = np.concatenate([each.symbols[1:] for each in taken if each.subject == name])
        assert bytes(read[read != START].tolist()) == b"".join(text) * 2
    assert {each.subject for each in taken[-6:]} == {"long", "short"} and not any(each.caution for each in taken)


def test_only_what_a_read_leaves_out_is_replayed():
    texts = {"a": sums(200_000), "b": words(200_000), "c": sums(200_000, 1)}
    memory, new = finished(syllabus_of(texts)), random.Random(0).randbytes(100_000).hex().encode()

    def replayed(texts):
        taken = list(stretches(syllabus_of(texts, memory)))
        return {name: sum(each.subject == name for each in taken) / len(taken) for name in "ab"}, taken[0].caution

    assert replayed({"new": new, "c": texts["c"]}) == (pytest.approx({"a": 0.2, "b": 0.2}, abs=0.02), 1)
    assert not syllabus_of({f"renamed {name}": text for name, text in texts.items()}, memory).replay
    shares, caution = replayed({"x": texts["a"], "y": texts["b"][:9000] + b"typo" + texts["b"][9000:], "c": texts["c"]})
    assert shares["a"] == 0 and 0 < shares["b"] < 0.08 and caution < 0.3
