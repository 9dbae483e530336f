import csv
import json
import subprocess
import sys

import pytest
from conftest import SHARED, nightlab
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
    "no header": CLEAN.partition("\n")[2].encode(),
    "synonyms": CLEAN.replace("commit", "Experiment")
    .replace("status", "KEPT")
    .replace("description", "notes")
    .encode(),
}


def run_with(description):
    return Run("t", "try", "a" * 40, "b" * 40, description, "keep", "", 1.5, 0, 0)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "r.tsv").write_bytes(SAVED_AS[form])
    assert read_rows(tmp_path / "r.tsv") == ROWS


def test_the_best_is_a_kept_run_and_a_bad_line_is_reported(tmp_path):
    (tmp_path / "r.tsv").write_text(CLEAN + "eeeeeee\tgood\t1\tkeep\tx\n", "utf-8")
    done = nightlab("board", tmp_path / "r.tsv", "--json")
    assert json.loads(done.stdout) == {"baseline": vars(ROWS[1]), "best": vars(ROWS[2]), "rows": list(map(vars, ROWS))}
    assert "line 6: val_bpb is 'good'" in done.stderr


def test_a_file_of_something_else_is_refused(tmp_path):
    (tmp_path / "r.tsv").write_text("Dear diary\n")
    with pytest.raises(LabError, match="no row with a val_bpb"):
        read_rows(tmp_path / "r.tsv")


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
    modules = "nightlab.cli, nightlab.record.board, nightlab.agents.search, nightlab.night.loop"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
