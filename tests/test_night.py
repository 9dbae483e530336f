import json
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import (
    ROOT,
    SCRIPT,
    agent_doing,
    git,
    ledger_runs,
    nightlab,
    rows,
    running_script,
    setting,
    started,
    wait_until,
)

from nightlab.lab import Lab

ENDLESS = SCRIPT.replace("STRENGTH = 0.5", "time.sleep(600)")


def with_strength(value):
    return SCRIPT.replace("= 0.5", f"= {value}")


def test_init_commits_a_lab_and_never_overwrites(tmp_path):
    nightlab("init", tmp_path / "lab")
    tracked = [".gitignore", "lab.yaml", "prepare.py", "program.md", "results.tsv", "train.py"]
    assert git(tmp_path / "lab", "ls-files").split() == tracked
    assert git(tmp_path / "lab", "status", "--porcelain") == ""
    assert git(tmp_path / "lab", "show", "HEAD:train.py") == (ROOT / "train.py").read_text()
    (tmp_path / "train.py").write_text("mine")
    assert "already has train.py" in nightlab("init", tmp_path, status=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lab", "train.py"]
    assert (tmp_path / "train.py").read_text() == "mine"


def test_a_night_keeps_gains_records_everything_and_leaves_the_user_alone(lab, tmp_path):
    (lab / "staged.txt").write_text("staged")
    git(lab, "add", "staged.txt")
    (lab / "program.md").write_text("An uncommitted brief.")
    git(lab, "config", "commit.gpgSign", "true")
    for name in ("pre-commit", "reference-transaction"):
        (lab / ".git/hooks" / name).write_text("#!/bin/sh\nexit 1")
        (lab / ".git/hooks" / name).chmod(0o755)
    before = git(lab, "rev-parse", "HEAD"), (lab / ".git/index").read_bytes(), (lab / ".git/HEAD").read_text()
    agent = agent_doing(  # each edit is asked for before the last one's verdict, so none clashes with a keep
        tmp_path,
        setting(0.8) + "; rm prepare.py; echo chatter >&2",
        "echo 'raise SystemExit(3)' >> train.py; printf '=1+1\\t\\033[31m$(reboot)\\n'",
        setting(0.2),
        "echo 'def (' >> train.py; echo typo",
        "echo '# a remark' >> train.py; echo remark",
        setting(7, "LABEL"),
        setting(0.2) + "; echo Memo: once more",
        setting(1.0),
    )
    done = nightlab("run", "--tag", "t", "--agent", agent, "--experiments", 8, cwd=lab)

    table = rows(lab)
    assert [row[3:] for row in table] == [
        ["keep", "baseline"],
        ["keep", "strength 0.8"],
        ["crash", "'=1+1 $(reboot)"],
        ["discard", "strength 0.2"],
        ["crash", "typo"],
        ["discard", "remark"],
        ["discard", "label 7"],
        ["discard", "strength 0.2"],
        ["keep", "strength 1.0"],
    ]
    assert [index for index, row in enumerate(table) if row[1] == "0.000000"] == [2, 4, 5, 7]
    assert table[8][1] < table[1][1] == table[6][1] < table[0][1] < table[3][1]
    assert f"incumbent {table[8][0]}: level {table[8][1]}" in done.stdout
    assert "nightlab audit --tag t" in done.stdout
    assert git(lab, "log", "--format=%s", "HEAD..autoresearch/t").splitlines() == ["strength 1.0", "strength 0.8"]
    assert git(lab, "diff", "--name-only", "HEAD", "autoresearch/t") == "train.py\n"
    assert {row[0] for row in table} <= {commit[:7] for commit in git(lab, "rev-list", "--all").split()}
    assert "STRENGTH = 0.8" in git(lab, "show", f"{table[2][0]}:train.py")  # carried over to the new incumbent
    prompt = (tmp_path / "agent/prompts/7").read_text()
    assert all(part in prompt for part in ("An uncommitted brief.", "strength 0.2", table[1][1], "by cmd"))
    assert [run.memo for run in ledger_runs(lab) if run.memo] == ["once more"]
    after = git(lab, "rev-parse", "HEAD"), (lab / ".git/index").read_bytes(), (lab / ".git/HEAD").read_text()
    assert after == before
    assert (lab / "train.py").read_text() == SCRIPT

    board = json.loads(nightlab("board", "--json", cwd=lab).stdout)
    assert board["rows"] == json.loads(nightlab("board", lab / "results.tsv", "--json").stdout)["rows"]
    assert board["best"]["description"] == "strength 1.0"
    assert board["rows"][2]["description"] == "=1+1 $(reboot)"


def test_the_same_command_resumes_and_restores_erased_rows(lab):
    nightlab("run", "--experiments", 2, cwd=lab)
    first = rows(lab)
    git(lab, "reset", "--hard")
    nightlab("run", "--experiments", 2, cwd=lab)
    assert rows(lab) == first
    nightlab("run", "--experiments", 3, cwd=lab)
    assert rows(lab)[:3] == first
    assert [row[4].split()[0] for row in rows(lab)] == ["baseline", "strength", "strength", "strength"]


def test_a_new_tag_starts_from_the_last_best_unless_the_user_has_committed(lab):
    nightlab("run", "--tag", "a", "--agent", "cmd:" + setting(0.9), "--experiments", 1, cwd=lab)
    first_night, best = (lab / "results.tsv").read_text(), rows(lab)[1][0]
    assert f"starts from {best}" in nightlab("run", "--tag", "b", "--experiments", 0, cwd=lab).stderr
    assert [row[0] for row in rows(lab)] == [best]
    assert [file.read_text() for file in (lab / ".nightlab/archive").iterdir()] == [first_night]
    assert len(json.loads(nightlab("board", "--tag", "a", "--json", cwd=lab).stdout)["rows"]) == 2

    (lab / "train.py").write_text(with_strength(0.3))
    assert "uncommitted" in nightlab("run", "--tag", "c", status=2, cwd=lab).stderr
    git(lab, "commit", "-m", "Mine", "train.py")
    nightlab("run", "--tag", "c", "--experiments", 0, cwd=lab)
    assert git(lab, "rev-parse", "HEAD").startswith(rows(lab)[0][0])
    nightlab("run", "--tag", "d", "--from", best, "--experiments", 0, cwd=lab)
    assert rows(lab)[0][0] == best


def test_committing_a_kept_script_loses_no_later_gain(lab):
    nightlab("run", "--tag", "a", "--agent", "cmd:" + setting(0.7), "--experiments", 1, cwd=lab)
    git(lab, "restore", "--source", "autoresearch/a", "train.py")
    git(lab, "commit", "-m", "Adopt", "train.py")
    nightlab("run", "--tag", "a", "--agent", "cmd:" + setting(0.9), "--experiments", 2, cwd=lab)
    nightlab("run", "--tag", "b", "--experiments", 0, cwd=lab)
    assert git(lab, "show", "autoresearch/b:train.py") == with_strength(0.9)


def test_a_checked_out_branch_is_never_moved(lab):
    nightlab("run", "--tag", "t", "--experiments", 0, cwd=lab)
    git(lab, "switch", "autoresearch/t")
    head = git(lab, "rev-parse", "HEAD")
    command = ("run", "--tag", "t", "--agent", "cmd:" + setting(0.9), "--experiments", 1)
    assert "checked out" in nightlab(*command, cwd=lab).stderr
    assert git(lab, "rev-parse", "HEAD") == head
    git(lab, "switch", "main")
    nightlab(*command, cwd=lab)
    assert git(lab, "show", "autoresearch/t:train.py") == with_strength(0.9)


def test_a_lab_in_a_subfolder_of_a_repository(lab):
    (lab / "sub").mkdir()
    git(lab, "mv", "train.py", "lab.yaml", "program.md", "results.tsv", "sub")
    git(lab, "commit", "-m", "Move")
    nightlab("run", "--tag", "t", "--agent", "cmd:" + setting(0.9), "--experiments", 1, cwd=lab / "sub")
    assert git(lab, "diff", "--name-only", "HEAD", "autoresearch/t") == "sub/train.py\n"


def test_mistakes_are_refused_with_their_cause(lab, tmp_path):
    nightlab("run", "--tag", "t", "--experiments", 0, cwd=lab)
    git(lab, "branch", "autoresearch/theirs")
    for arguments, cause in [
        (["--tag", "t", "--budget", 3], "ran with budget 2, and now it is 3"),
        (["--tag", "../x"], "can't be a tag"),
        (["--tag", "theirs"], "not in this lab's ledger"),
        (["--from", "nowhere"], "nowhere is not a commit"),
        (["--data", "~nobodyx/books"], "there is no"),
        (["--agent", "oracle"], "no agent 'oracle'"),
        (["--agent", "cmd:no-such-program"], "can't be run"),
    ]:
        assert cause in nightlab("run", *arguments, cwd=lab, status=2).stderr
    assert len(rows(lab)) == 1
    assert "not a lab" in nightlab("run", cwd=tmp_path, status=2).stderr
    with sqlite3.connect(lab / ".nightlab/ledger.sqlite") as ledger:
        ledger.execute("PRAGMA user_version = 99")
    assert "newer nightlab" in nightlab("board", cwd=lab, status=2).stderr


def test_a_failing_baseline_ends_the_night_with_the_cause(lab):
    (lab / "train.py").write_text("STRENGTH = 0.5\nimport missing_module")
    git(lab, "commit", "-am", "Break it")
    assert "No module named 'missing_module'" in nightlab("run", cwd=lab, status=2).stderr


def test_hours_end_a_night(lab):
    nightlab("run", "--hours", 1.9 / 3600, cwd=lab)  # less than one budget
    assert len(rows(lab)) == 1


def test_hours_count_a_suspend(lab):
    program = """
import os, time
from nightlab.cli import main
awake = time.time
time.time = lambda: awake() + 7200 * os.path.exists("woken")
main()
"""
    with subprocess.Popen([sys.executable, "-c", program, "run", "--hours", "1"], cwd=lab) as night:
        try:
            wait_until(lambda: rows(lab))
            (lab / "woken").touch()
            assert night.wait(60) == 0
        finally:
            night.kill()


def test_try_keeps_or_reverts_the_working_copy(lab):
    (lab / "train.py").write_text(with_strength(0.9))
    nightlab("try", "-m", "stronger", cwd=lab)
    assert (lab / "train.py").read_text() == with_strength(0.9)
    assert "same as the incumbent" in nightlab("try", "-m", "again", cwd=lab, status=2).stdout

    (lab / "train.py").write_text(with_strength(0.1))
    output = nightlab("try", "-m", "weaker", cwd=lab).stdout
    assert (lab / "train.py").read_text() == with_strength(0.9)
    subprocess.run(output.partition("To get the edit back: ")[2].split(), cwd=lab, check=True)
    assert (lab / "train.py").read_text() == with_strength(0.1)

    (lab / "train.py").write_text(with_strength(0.9).replace("LABEL = 0\n", ""))
    nightlab("try", "-m", "simpler", cwd=lab)
    statuses = [["keep", "baseline"], ["keep", "stronger"], ["discard", "weaker"], ["keep", "simpler"]]
    assert [row[3:] for row in rows(lab)] == statuses


def test_try_judges_an_edit_that_was_committed_first(lab):
    nightlab("run", "--experiments", 0, cwd=lab)
    (lab / "train.py").write_text(with_strength(0.1))
    git(lab, "commit", "-m", "Weaker", "train.py")
    nightlab("try", "-m", "caf\udce9", cwd=lab)
    assert [row[3:] for row in rows(lab)] == [["keep", "baseline"], ["discard", "caf?"]]


def test_uncommitted_work_stops_no_night_from_resuming_and_is_not_lost_unwarned(lab):
    nightlab("run", "--agent", "cmd:" + setting(0.9), "--experiments", 1, cwd=lab)
    (lab / "train.py").write_text("# work in progress")
    done = nightlab("run", "--experiments", 0, cwd=lab)
    assert ("resumes" in done.stderr, "in place of your uncommitted changes" in done.stdout) == (True, True)
    assert f"--from {rows(lab)[1][0]}" in nightlab("run", "--tag", "new", cwd=lab, status=2).stderr


@pytest.mark.parametrize("timeout_signal", [signal.SIGTERM, signal.SIGKILL])
def test_try_outlives_its_caller_and_spares_later_edits(lab, timeout_signal, monkeypatch):
    monkeypatch.setenv("NIGHTLAB_BUDGET", "100")
    nightlab("run", "--experiments", 1, "--agent", "cmd:true", cwd=lab)
    gate = "while not Path('go').exists(): time.sleep(0.05)"
    (lab / "train.py").write_text(with_strength(0.1).replace("time.sleep(SECONDS)", gate))
    with started("try", "-m", "slow", cwd=lab) as caller:
        pid = wait_until(Lab(lab).holder)
        run = wait_until(lambda: running_script(pid))
        for process in [*psutil.Process(caller.pid).children(recursive=True), caller]:
            process.send_signal(timeout_signal)
        caller.wait(60)
    (lab / "train.py").write_text("# the next idea\n")
    assert "still running" in nightlab("try", "-m", "too soon", cwd=lab, status=2).stderr
    Path(run.cwd(), "go").touch()
    assert "edited since" in nightlab("try", "--wait", cwd=lab).stdout
    assert (lab / "train.py").read_text() == "# the next idea\n"
    assert rows(lab)[-1][3:] == ["discard", "slow"]


def test_ctrl_c_cancels_a_try_and_keeps_the_edit(lab):
    edit = ENDLESS
    (lab / "train.py").write_text(edit)
    with started("try", "-m", "slow", cwd=lab, stdout=subprocess.PIPE) as caller:
        assert any("run 1: slow" in line for line in caller.stdout)
        caller.send_signal(signal.SIGINT)
        assert caller.wait(60) == 130
    assert (lab / "train.py").read_text() == edit
    nightlab("run", "--from", "HEAD", "--experiments", 0, cwd=lab)
    assert len(rows(lab)) == 1


@pytest.mark.parametrize("moment", ["launching", "printing"])
def test_ctrl_c_cancels_a_try_whatever_its_caller_is_doing(lab, moment):
    (lab / "train.py").write_text(ENDLESS)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, b"\n" * 2**20)  # a full pipe holds the caller in its first print
    os.set_blocking(writer, True)
    with started("try", "-m", "slow", cwd=lab, stdout=writer) as caller, os.fdopen(reader) as screen:
        os.close(writer)
        wait_until((lab / ".nightlab/try.log").exists if moment == "launching" else lambda: rows(lab))
        caller.send_signal(signal.SIGINT)
        assert screen.read().split()[-1:] == ["Stopped."]
        assert (caller.wait(60), Lab(lab).holder()) == (130, None)


def test_ctrl_c_in_a_finaliser_is_not_lost():
    program = """
import signal, time
from nightlab.interrupts import heed_interrupts

class Doomed:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

heed_interrupts()
try:
    Doomed()
    time.sleep(20)
except KeyboardInterrupt:
    print("stopped")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("stopped\n", "")
