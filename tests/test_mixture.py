import itertools
import math
import re
import signal
import subprocess
import sys
from collections import Counter
from fractions import Fraction
from random import Random

import pytest
from conftest import ROOT, wait_until
from hypothesis import given
from hypothesis import strategies as st

from nightlab.errors import LabError
from nightlab.learner.mixture import arithmetic, installed
from nightlab.learner.mixture.build import build_mixture
from nightlab.learner.mixture.chess import SQUARES, START, Position, is_in_check
from nightlab.learner.mixture.games import games

BUILD = """
import pathlib, sys
from nightlab.learner.mixture.build import build_mixture
build_mixture(pathlib.Path(sys.argv[1]), megabytes=float(sys.argv[2]), subjects=sys.argv[3:])
assert "torch" not in sys.modules
"""


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.glob("[!.]*/*")}


def building(*arguments):
    return subprocess.Popen([sys.executable, "-c", BUILD, *map(str, arguments)], cwd=ROOT, stderr=subprocess.DEVNULL)


def test_each_subject_has_its_size_and_the_seed_alone_decides_its_text(tmp_path):
    sizes = build_mixture(tmp_path / "a", megabytes=0.11)
    first = files_in(tmp_path / "a")
    assert list(sizes) == ["code", "prose", "arithmetic", "chess"]
    for name, size in sizes.items():
        assert 110_000 <= size == sum(len(text) for file, text in first.items() if file.startswith(name)) < 170_000
        assert f"{name} ({size:,} bytes, seed 0)" in (tmp_path / "a/.credits.txt").read_text()
    assert {"chess/000000.txt", "chess/000001.txt"} < set(first)

    assert building(tmp_path / "b", 0.11, *reversed(sizes)).wait() == 0
    assert files_in(tmp_path / "b") == first
    build_mixture(tmp_path / "c", megabytes=0.01, seed=1)
    assert not any(first[name].startswith(text) for name, text in files_in(tmp_path / "c").items())


def test_what_is_there_is_left_alone(tmp_path, capsys):
    (tmp_path / "chess").mkdir()
    (tmp_path / "chess/mine.txt").write_text("mine")
    (tmp_path / ".credits.txt").write_text("mine\n")
    assert list(build_mixture(tmp_path, megabytes=0.01, subjects=["Chess", "arithmetic", "chess"])) == ["arithmetic"]
    assert "left unchanged: chess" in capsys.readouterr().err
    assert set(before := files_in(tmp_path)) == {"chess/mine.txt", "arithmetic/000000.txt"}
    assert build_mixture(tmp_path, seed=1, subjects=["chess", "arithmetic"]) == {}
    assert files_in(tmp_path) == before
    assert (tmp_path / ".credits.txt").read_text().startswith("mine\narithmetic")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_subject_is_not_there_and_is_built_next_time(tmp_path, ending):
    with building(tmp_path, 100, "arithmetic") as process:
        try:
            wait_until((tmp_path / ".partial/000001.txt").exists)
            with pytest.raises(LabError, match="Another command"):
                build_mixture(tmp_path)
        finally:
            process.send_signal(ending)
    assert not list(tmp_path.glob("[!.]*"))
    assert (tmp_path / ".partial").exists() == (ending == signal.SIGKILL)
    build_mixture(tmp_path, megabytes=0.01, subjects=["arithmetic"])
    assert [file.name for file in tmp_path.glob("*/*")] == ["000000.txt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": ["code", "../chess"]}, "no subject '../chess'. Choose from code"),
        ({"subjects": ["wikipedia"]}, "Pass --public"),
        *(({"megabytes": size}, "size is from") for size in (0, -1, math.nan, math.inf)),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(LabError, match=message):
        build_mixture(tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_place_for_subjects(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LabError, match="Can't build subjects"):
        build_mixture(tmp_path / "file")


def test_installed_files_go_to_one_subject_once_and_a_short_source_is_pointed_out(tmp_path, monkeypatch, capsys):
    sentence = "This paragraph is long enough, and plain enough, to count as a piece of prose."
    documented = f'def f():\n    """Short.\n\n    {sentence}\n\n    >>> f()\n    """\n'
    for index, text in enumerate([documented, documented, "x = 1\n", "x = 1\n"]):
        (tmp_path / f"{index}.py").write_text(text)
    monkeypatch.setattr(installed, "installed_files", lambda: tmp_path.glob("*.py"))
    build_mixture(tmp_path, subjects=["code", "prose"])
    assert files_in(tmp_path) == {"code/000000.txt": b"x = 1\n\n", "prose/000000.txt": f"{sentence}\n\n".encode()}
    assert "all that its source holds" in capsys.readouterr().err


def value_of(expression, x=None):
    exact = re.sub(r"\d+", r"Fraction(\g<0>)", expression).replace("% of", "/ 100 *").replace("remainder", ",")
    return eval(exact, {"Fraction": Fraction, "gcd": lambda a, b: math.gcd(int(a), int(b)), "x": x})


@given(st.integers())
def test_every_step_and_answer_is_right(seed):
    for problem in itertools.islice(arithmetic.problems(Random(seed)), 40):
        question, *steps, answer = (line.rpartition(": ")[2] for line in problem.splitlines())
        result = value_of(answer)
        equations = [part for step in steps for part in step.split(", ") if "=" in part]
        assert equations
        if question.startswith("solve "):
            equations.append(question.removeprefix("solve "))
        elif "remainder" in answer:
            assert result == divmod(*map(int, question.split(" / ")))
        else:
            assert result == value_of(question)
        for equation in equations:
            assert len({value_of(side, result) for side in equation.split(" = ")}) == 1, problem
        if "ones:" in problem:  # the digits written, and a last carry, spell the answer
            digits = [step.removesuffix(", carry 1")[-1] for step in steps] + ["1"] * ("carry" in steps[-1])
            assert int("".join(reversed(digits))) == result


def position_of(fen):
    ranks, side, castles = fen.split()
    board = re.sub(r"\d", lambda gap: "." * int(gap[0]), "".join(reversed(ranks.split("/"))))
    corners = {"K": 7, "Q": 0, "k": 63, "q": 56}
    return Position(list(board), side == "w", frozenset(corners[each] for each in castles.strip("-")))


def legal(position):
    moves = position.candidates()
    return {position.notation(move, moves): after for move in moves if (after := position.after(move))}


def perft(position, depth):
    afters = filter(None, map(position.after, position.candidates()))
    return sum(perft(after, depth - 1) if depth > 1 else 1 for after in afters)


@pytest.mark.parametrize(
    ("fen", "depth", "count"),
    [
        ("rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq", 3, 8902),
        ("r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq", 3, 97_862),
        ("8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w -", 4, 43_238),
        ("r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq", 3, 9467),
        ("rnbq1k1r/pp1Pbppp/2p5/8/2B5/8/PPP1NnPP/RNBQK2R w KQ", 3, 62_379),
    ],
)
def test_the_standard_perft_positions_have_their_known_counts(fen, depth, count):
    assert perft(position_of(fen), depth) == count


@pytest.mark.parametrize(
    ("fen", "some"),
    [
        ("1k6/8/8/8/4Q2Q/8/K7/7Q w -", {"Qee1", "Q1e1", "Qh4e1"}),
        ("k3r3/8/8/8/8/8/4N3/1N2K3 w -", {"Nc3"}),  # the other knight is pinned
        ("1n2k3/P7/8/8/8/8/8/R3K2R w KQ", {"a8=N", "axb8=Q", "O-O", "O-O-O"}),
    ],
)
def test_notation_says_just_enough(fen, some):
    assert some < set(legal(position_of(fen)))


def test_games_are_legal_and_their_marks_and_results_are_true():
    endings = Counter()
    for game in itertools.islice(games(Random(0)), 40):
        *words, result = game.split()
        assert words[::3] == [f"{number + 1}." for number in range(len(words[::3]))]
        position = START
        for word in (word for word in words if not word.endswith(".")):
            position = legal(position)[word.rstrip("+#")]
            assert is_in_check(position.board, position.white) == (word[-1] in "+#")
        is_mate = is_in_check(position.board, position.white) and not legal(position)
        assert is_mate == word.endswith("#")
        assert result in ["0-1" if position.white else "1-0", *["1/2-1/2"] * (not is_mate)]
        endings["mate" if is_mate else result] += 1
    assert len(endings) == 4


def test_play_has_habits_and_still_varies():
    played = list(itertools.islice(games(Random(1)), 100))
    centre = {square for square in SQUARES if square[0] in "cdef" and square[1] in "34"}
    assert sum(game.split()[1][-2:] in centre for game in played) > 95  # uniform play would give 50
    assert sum("O-O" in game for game in played) > 70
    assert len({" ".join(game.split()[:15]) for game in played}) > 95
