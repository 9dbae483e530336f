import csv
import io
import json
import subprocess
import sys

import pytest
from conftest import HEADER, NIGHTLAB, SHARED, nightlab
from hypothesis import given
from hypothesis import strategies as st

from nightlab.errors import LabError
from nightlab.record.board import Board
from nightlab.record.ledger import Run
from nightlab.record.results import render, write_results
from nightlab.record.rows import Row, read_rows
from nightlab.text import one_line

CLEAN = (
    "commit\tval_bpb\tmemory_gb\tstatus\tdescription\n"
    "aaaaaaa\t0.000000\t0.0\tcrash\tfirst try\n"
    "bbbbbbb\t1.500000\t1.0\tkeep\tbaseline\n"
    "ccccccc\t1.250000\t1.0\tkeep\tdéjà vu\n"
    "ddddddd\t1.100000\t1.0\tdiscard\ttoo long\n"
)
ROWS = [
    Row("aaaaaaa", None, "crash", "first try"),
    Row("bbbbbbb", 1.5, "keep", "baseline"),
    Row("ccccccc", 1.25, "keep", "déjà vu"),
    Row("ddddddd", 1.1, "discard", "too long"),
]
SAVED_AS = {
    "clean": CLEAN.encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "commas": CLEAN.replace("\t", ",").encode("utf-8-sig"),
    "decimal commas": CLEAN.replace("\t", ";").replace(".", ",").encode(),
    "title and gaps": ("My night\n\n" + CLEAN.replace("\n", "\n\t\t\n")).encode(),
    "spaces": CLEAN.replace("1.250000\t1.0\tkeep\t", "1.25 1.0 keep ").replace("c\t", "c  ").encode(),
    "totals": (CLEAN + "Total\t3.85\t3.0\t\t\n\t1.28\t1.0\tAverage\t\n\t3.85\t\t\t\n").encode(),
    "units": CLEAN.replace("\n", "\n\t-\tGB\t\t\n", 1).encode(),
    "joined": CLEAN.replace("\nccc", "\n" + CLEAN.partition("\n")[0] + "\nccc").encode(),
    "sentence case": CLEAN.replace("keep", "Kept.").encode(),
    "no header": CLEAN.partition("\n")[2].encode(),
    "synonyms": CLEAN.replace("commit", "Experiment")
    .replace("status", "KEPT")
    .replace("description", "notes")
    .encode(),
}


def run_with(description):
    names = {"tag": "t", "proposer": "try", "commit": "a" * 40, "script": "b" * 40}
    return Run(**names, description=description, status="keep", verdict="", val_bpb=1.5)


def read(folder, text):
    (folder / "r.tsv").write_bytes(text.encode())
    return read_rows(folder / "r.tsv")


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "r.tsv").write_bytes(SAVED_AS[form])
    assert read_rows(tmp_path / "r.tsv") == ROWS


def test_the_best_is_a_kept_run_and_a_bad_line_is_reported(tmp_path):
    (tmp_path / "r.tsv").write_text(CLEAN + "eeeeeee\tgood\t1\tkeep\tx\n", "utf-8")
    done = nightlab("board", tmp_path / "r.tsv", "--json")
    assert json.loads(done.stdout) == {"baseline": vars(ROWS[1]), "best": vars(ROWS[2]), "rows": list(map(vars, ROWS))}
    assert "line 6: val_bpb is 'good'" in done.stderr


@given(
    st.lists(st.text(alphabet='ab "\n,é').map(lambda text: f"x{text}x"), min_size=1, max_size=5),
    st.sampled_from("\t;"),
    st.permutations(range(4)),
)
def test_cells_that_a_spreadsheet_quoted_are_read_whole(tmp_path_factory, descriptions, separator, order):
    rows, file = [Row("abc1234", 1.5, "keep", description) for description in descriptions], io.StringIO()
    table = [list(vars(rows[0])), *(list(vars(row).values()) for row in rows)]
    csv.writer(file, delimiter=separator).writerows([cells[at] for at in order] for cells in table)
    assert read(tmp_path_factory.mktemp("board"), file.getvalue()) == rows


@given(
    st.lists(st.sampled_from(['"open', 'shut"', '"', "plain", '"a" b', ""]), min_size=2, max_size=8),
    st.sampled_from(["{}\t1.5\t1\tkeep\t{}", "{}\tN/A\t0\tcrash\t{}", "{}\t1.5\t1\todd\t{}"]),
    st.sampled_from(["", "\textra\tcolumns"]),
)
def test_a_stray_quote_swallows_no_row(tmp_path_factory, descriptions, form, unfilled):
    lines = [CLEAN.partition("\n")[0] + unfilled, *(form.format(*pair) for pair in enumerate(descriptions))]
    rows = read(tmp_path_factory.mktemp("board"), "\n".join(lines))
    assert [row.commit for row in rows] == [str(number) for number in range(len(descriptions))]


def test_lines_keep_their_numbers_after_a_cell_of_several(tmp_path, capsys):
    rows = read(tmp_path, CLEAN.replace("baseline", '"base\n\nlr 0.04"') + "Total\t3.85\t\t\t\n")
    assert rows[1].description == "base\n\nlr 0.04"
    assert "line 8: it holds totals" in capsys.readouterr().err


def test_a_run_is_not_taken_for_a_total(tmp_path):
    assert read(tmp_path, "val_bpb\tnotes\n1.5\t\n") == [Row("", 1.5, "", "")]
    assert read(tmp_path, "max\t1.5\t1\tkeep\tmean\n") == [Row("max", 1.5, "keep", "mean")]


def test_keeps_within_the_noise_are_marked(tmp_path):
    read(tmp_path, CLEAN + "e\t1.249\t1\tkeep\tluck\nf\t1.2485\t1\tdiscard\tnear\ng\t1.4\t1\tkeep\tworse\n")
    shown = nightlab("board", tmp_path / "r.tsv", "--noise", 0.001).stdout
    assert [line.split()[-1] for line in shown.splitlines() if "keep ~" in line] == ["luck"]
    assert "marked ~: 1 of 3" in shown
    assert json.loads(Board.of_file(tmp_path / "r.tsv", 0.3).as_json())["within_noise"] == [2, 4, 6]
    assert "~" not in Board.of_file(tmp_path / "r.tsv").as_text()


@pytest.mark.parametrize("noise", [-1, float("nan"), float("inf")])
def test_a_noise_that_makes_no_sense_is_refused(noise):
    with pytest.raises(LabError, match="--noise"):
        Board("t", ROWS, noise)


def test_a_file_of_something_else_is_refused(tmp_path):
    (tmp_path / "r.tsv").write_text("Dear diary\n")
    with pytest.raises(LabError, match="no row with a val_bpb"):
        read_rows(tmp_path / "r.tsv")


def test_a_pipe_is_refused_and_not_shown_as_empty():
    done = subprocess.run([NIGHTLAB, "board", "/dev/stdin"], input=HEADER, capture_output=True, text=True)
    assert (done.returncode, "is a pipe" in done.stderr) == (2, True)


def test_text_from_a_file_cannot_drive_the_terminal():
    text = Board("t", [Row("\x1b[2Ja", 1.0, "keep", "x\x1b]0;title\x07\ry")]).as_text()
    assert text.splitlines()[-1].split() == ["0", "1.000000", "keep", "a", "x", "y"]


@given(st.text(alphabet='ab =+-@"\t\n;,é中').map(one_line))
def test_any_description_is_one_cell_and_never_a_formula(tmp_path_factory, description):
    file = tmp_path_factory.mktemp("board") / "r.tsv"
    file.write_bytes(render([run_with(description)]))
    assert read_rows(file) == [Row("aaaaaaa", 1.5, "keep", description)]
    _, cells = csv.reader(file.read_text("utf-8").splitlines(), delimiter="\t")
    assert cells[4] == ("'" + description if description.startswith(("=", "+", "-", "@")) else description)


def test_rows_that_a_person_wrote_are_archived(tmp_path):
    (tmp_path / "r.tsv").write_text(CLEAN, "utf-8")
    for count in (1, 2):
        write_results(tmp_path / "r.tsv", [run_with("ours")] * count, tmp_path / "archive")
    assert [file.read_text("utf-8") for file in (tmp_path / "archive").iterdir()] == [CLEAN]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared data")
def test_real_files_are_read_in_full():
    for file in (SHARED / "data/results").glob("*.tsv"):
        _, *lines = file.read_text("utf-8").strip().splitlines()
        assert len(read_rows(file)) == sum(not line.startswith("---") for line in lines)  # section titles
    upstream = Board.of_file(SHARED / "data/results/karpathy__autoresearch.tsv")
    assert (upstream.baseline.val_bpb, round(upstream.best.val_bpb, 4)) == (0.9979, 0.9697)


def test_only_a_run_imports_torch():
    modules = "nightlab.cli, nightlab.record.board, nightlab.agents.search, nightlab.night.loop, nightlab.night.morning"
    check = f"import sys, {modules}; assert 'torch' not in sys.modules and 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
