"""What users stored with a release opens whole today. The figures are those that the release itself printed.

Never write an archive again: a change that fails here needs a migration. A release with a new format adds its own.
"""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from conftest import nightlab, rows
from learners import learner_command

from nightlab.settings import load_settings

ROWS = [
    ("0c4cd11", 5.093079, "keep", "baseline"),
    ("24de393", 3.427746, "keep", "more steps, café"),
    ("8dc1877", 5.366923, "discard", "fewer steps"),
    ("f5622cc", None, "crash", "give up"),
]


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_a_night_s_records_and_its_model_open(stored, monkeypatch):
    lab = stored / "lab"
    for source in ([], ["results.tsv"]):
        board = json.loads(nightlab("board", *source, "--json", cwd=lab).stdout)
        assert [tuple(row.values()) for row in board["rows"]] == ROWS
    assert "gain +1.696526 on the test split" in nightlab("board", cwd=lab).stdout
    shown = nightlab("show", 1, cwd=lab).stdout
    assert all(part in shown for part in ("+STEPS = 200", "204,800 tokens", "disturbed:", "4.6689"))
    nightlab("report", cwd=lab)
    assert "fewer steps" in (lab / "report.html").read_text()
    assert nightlab("sample", "def ", "--temperature=0", "--tokens=12", cwd=lab).stdout == "def ', ', ', ', \n"
    monkeypatch.delenv("NIGHTLAB_BUDGET")
    assert load_settings(lab).budget == 30


def test_the_lab_trains_by_hand_and_holds_another_night(stored):
    lab, earlier = stored / "lab", (stored / "lab/results.tsv").read_bytes()
    subprocess.run([sys.executable, "train.py"], cwd=lab, check=True)  # with the release's prepare.py
    nightlab("run", "--tag", "two", "--agent", "cmd:true", "--experiments", 0, "--budget", 60, cwd=lab)
    assert [row[3] for row in rows(lab)] == ["keep"]
    assert [file.read_bytes() for file in (lab / ".nightlab/archive").iterdir()] == [earlier]
    assert len(json.loads(nightlab("board", "--tag", "one", "--json", cwd=lab).stdout)["rows"]) == len(ROWS)


def test_a_learner_predicts_as_it_did_and_ends_the_read_that_was_cut_short(stored):
    folder = stored / "learner"
    done = learner_command("read", folder / "sums.txt", "--weights", folder / "weights", "--save", "--json")
    outcome = json.loads(done.stdout)
    losses = {each["subject"]: each["before"] for each in outcome["subjects"]}
    assert losses == pytest.approx({"sums": 1.3499, "words": 0.4261}, abs=0.005)  # some CPUs compute in bf16
    assert (outcome["bytes"], outcome["is_finished"]) == (9875, True) and outcome["replayed"] > 6000
