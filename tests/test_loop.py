"""The loop with agents that are slow, wrong or down, and with a user who steers it."""

import json
import math
import os
import pty
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from conftest import (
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
from mock_agents import (
    KEY,
    block,
    block_edits,
    claude_edits,
    in_turn,
    mock_chat,
    mock_claude,
    mock_codex,
    needs_claude,
    needs_codex,
)
from mock_servers import Refuse, Say

from bench.labs import INSTANT, TAG, disagreements, make_lab
from bench.night import interrupt_again_and_again, kill_again_and_again
from nightlab.files import write_atomically
from nightlab.night.audit import difference
from nightlab.record.ledger import Ledger
from nightlab.record.watch import plot
from nightlab.referee.judge import judge

BREAK = "echo 'print(missing_name)' >> train.py"


def commit_script(lab, script):
    (lab / "train.py").write_text(script)
    git(lab, "commit", "-m", "Another script", "train.py")


def proposers(lab):
    return [run.proposer for run in ledger_runs(lab)[1:] if run.status not in ("repeat", "disturbed")]


@pytest.mark.parametrize(
    ("name", "mock", "edits"),
    [
        pytest.param("claude", mock_claude, claude_edits, marks=needs_claude),
        pytest.param("codex", mock_codex, block_edits, marks=needs_codex),
        ("chat", mock_chat, block_edits),
    ],
)
def test_a_real_agent_is_driven_through_a_whole_experiment(lab, tmp_path, monkeypatch, name, mock, edits):
    monkeypatch.setenv("NIGHTLAB_INPUT_PRICE", "2")
    monkeypatch.setenv("NIGHTLAB_OUTPUT_PRICE", "10")
    edit = ("STRENGTH = 0.5", "STRENGTH = 0.9; import os; print(os.environ)", f"stronger, says {KEY}")
    with mock(tmp_path, edits([edit])):
        done = nightlab("run", "--tag", "t", "--agent", name, "--experiments", 1, "--budget", 60, cwd=lab)
    assert rows(lab)[1][3:] == ["keep", "stronger, says [redacted]"]
    assert proposers(lab) == [name]
    with Ledger(lab / ".nightlab/ledger.sqlite") as ledger:
        assert ledger.spent("t") > 0
    recorded = done.stdout + done.stderr + git(lab, "log", "--all", "-p")
    assert KEY.encode() not in recorded.encode() + (lab / ".nightlab/ledger.sqlite").read_bytes()


def test_a_wrong_key_is_reported_before_the_first_run(lab, tmp_path):
    with mock_chat(tmp_path, lambda _: Refuse(401, "Incorrect API key")):
        assert "Incorrect API key" in nightlab("run", "--agent", "chat", cwd=lab, status=2).stderr
    assert rows(lab) == []


def test_max_cost_ends_the_night_and_holds_when_it_resumes(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("NIGHTLAB_INPUT_PRICE", "10")
    monkeypatch.setenv("NIGHTLAB_OUTPUT_PRICE", "1")
    answers = [Say(block("LABEL = 0", f"LABEL = {n}") + f"Change: label {n}", (2000, 100)) for n in range(1, 99)]
    with mock_chat(tmp_path, in_turn(*answers)) as server:
        assert "max_cost" in nightlab("run", "--tag", "t", "--agent", "chat", "--max-cost", 0.2, cwd=lab).stderr
        made = len(server.requests) - 1
        nightlab("run", "--tag", "t", "--agent", "chat", "--max-cost", 0.2, cwd=lab)
        assert "too little" in nightlab("run", "--tag", "t", "--agent", "chat", "--max-cost", 0.01, cwd=lab).stderr
    with Ledger(lab / ".nightlab/ledger.sqlite") as ledger:
        assert 0.04 < made * 0.0201 <= ledger.spent("t") <= 0.2
    assert proposers(lab).count("chat") == made


def test_a_crash_goes_back_with_its_traceback_and_the_repair_takes_its_row(lab, tmp_path):
    agent = agent_doing(tmp_path, f"{BREAK}; {setting(0.9)}", repair="sed -i.old '$d' train.py; echo mend")
    nightlab("run", "--agent", agent, "--experiments", 1, cwd=lab)
    assert [row[3:] for row in rows(lab)[1:]] == [["keep", "strength 0.9; repair: mend"]]
    assert "| NameError: name 'missing_name'" in (tmp_path / "agent/repairs").read_text()
    assert not (lab / ".nightlab/archive").exists()


def test_a_repair_outlasts_a_stop(lab, tmp_path):
    agent = agent_doing(tmp_path, f"{BREAK}; {setting(0.9)}", repair="sleep 600")
    with started("run", "--agent", agent, "--experiments", 1, "--budget", 60, cwd=lab):
        wait_until((tmp_path / "agent/repairs").exists)
    (tmp_path / "agent/repair.sh").write_text("sed -i.old '$d' train.py")
    nightlab("run", "--agent", agent, "--experiments", 1, "--budget", 60, cwd=lab)
    assert [row[3] for row in rows(lab)] == ["keep", "keep"]


def test_a_brief_that_vanishes_or_is_garbled_does_not_end_the_night(lab):
    with started("run", cwd=lab) as night:
        for spoil in (lambda file: None, Path.unlink, lambda file: file.write_bytes(bytes(99))):
            spoil(lab / "program.md")
            wanted = len(rows(lab)) + 2
            wait_until(lambda wanted=wanted: len(rows(lab)) >= wanted or night.poll() is not None)
        assert night.poll() is None


def test_a_hung_run_does_not_pass_the_hours(lab):
    agent = "cmd:sed -i.old 's/^STRENGTH/time.sleep(600); STRENGTH/' train.py"
    nightlab("run", "--experiments", 1, "--budget", 1, cwd=lab)  # the opening runs
    said = nightlab("run", "--agent", agent, "--hours", 14 / 3600, "--budget", 1, cwd=lab).stderr
    assert "(cmd)" in said and "no time for another run" in said
    assert "cmd" not in proposers(lab)


def test_a_last_repair_that_fails_holds_nothing_up(lab, tmp_path):
    nightlab("run", "--agent", agent_doing(tmp_path, BREAK, repair="exit 1"), "--experiments", 1, cwd=lab)
    assert proposers(lab) == ["cmd"]


def test_a_crash_gets_two_repairs_at_most(lab, tmp_path):
    nightlab("run", "--agent", agent_doing(tmp_path, BREAK, repair=BREAK), "--experiments", 1, cwd=lab)
    assert [run.status for run in ledger_runs(lab) if run.proposer == "cmd"] == ["crash"] * 3
    assert len(rows(lab)) == 2


def test_an_edit_that_clashes_with_a_keep_is_asked_for_again(lab, tmp_path):
    agent = agent_doing(tmp_path, setting(0.7), setting(0.8), "grep -q '= 0.7' train.py && " + setting(0.9))
    nightlab("run", "--agent", agent, "--experiments", 2, cwd=lab)
    assert [row[3:] for row in rows(lab)[1:]] == [["keep", "strength 0.7"], ["keep", "strength 0.9"]]
    assert "Being tried now, so don't repeat\n\n| strength 0.7" in (tmp_path / "agent/prompts/1").read_text()


@pytest.mark.parametrize("trouble", [["exit 1", "exit 1"], ["sleep 600"], []], ids=["down", "hung", "slow"])
def test_search_fills_in_and_the_agent_is_asked_again(lab, tmp_path, monkeypatch, trouble):
    monkeypatch.setenv("NIGHTLAB_AGENT_LIMIT", "8" if trouble == ["sleep 600"] else "60")
    until_let_go = f"until [ -e '{tmp_path}/agent/go' ]; do sleep 0.1; done; "
    agent = agent_doing(tmp_path, *trouble, until_let_go + setting(5, "LABEL"))
    with started("run", "--agent", agent, "--experiments", 1, "--budget", 0.5, cwd=lab) as night:
        wait_until(lambda: len(rows(lab)) > 1)
        (tmp_path / "agent/go").touch()
        assert night.wait(120) == 0
    *earlier, last = proposers(lab)
    assert (set(earlier), last) == ({"search, filling in"}, "cmd")


def test_an_agent_is_left_alone_until_its_quota_resets(lab, tmp_path):
    asked = []
    replies = in_turn(Refuse(429, "Slow down", "rate_limit_exceeded", {"Retry-After": 4}), Say("Change: none"))
    with mock_chat(tmp_path, lambda request: asked.append(time.time()) or replies(request)):
        nightlab("run", "--agent", "chat", "--experiments", 1, cwd=lab)
    assert asked[2] - asked[1] >= 4
    assert "search, filling in" in proposers(lab)


def test_a_hint_or_a_new_brief_drops_the_queued_edit_and_watch_shows_the_night(lab, tmp_path):
    slow = SCRIPT.replace("time.sleep(SECONDS)", "session.tell('curve', loss=2.5); time.sleep(SECONDS)")
    commit_script(lab, slow)
    agent = agent_doing(
        tmp_path, setting(50, "SECONDS"), *(setting(n, "LABEL") + "; printf '\\033[31m'" for n in (1, 2, 3))
    )
    assert "No night" in nightlab("watch", cwd=lab, status=2).stderr
    with started("run", "--agent", agent, "--budget", 60, cwd=lab) as night:
        wait_until((tmp_path / "agent/prompts/1").exists)
        nightlab("say", "try", "a wider model", cwd=lab)
        wait_until((tmp_path / "agent/prompts/2").exists)
        (lab / "notes").mkdir()
        (lab / "notes/idea.md").write_bytes("Gates helped a café.".encode("utf-16"))
        write_atomically(lab / "program.md", b"Be careful.")
        wait_until(lambda: "next: label 3" in nightlab("watch", cwd=lab).stdout)
        shown = nightlab("watch", cwd=lab).stdout
        assert all(part in shown for part in ("s left: seconds 50", "2.5000", "cost so far $0.00", "baseline"))

        terminal, screen = pty.openpty()
        with started("watch", cwd=lab, stdout=screen, env=os.environ | {"TERM": "xterm"}) as watcher:
            os.close(screen)
            seen = b""
            while b"seconds 50" not in seen:
                seen += os.read(terminal, 2**16)
            assert nightlab("stop", cwd=lab).stdout == "Stopped.\n"
            assert (night.wait(5), watcher.wait(10)) == (0, 0)
    prompt = (tmp_path / "agent/prompts/3").read_text()
    assert all(part in prompt for part in ("- try a wider model", "Gates helped a café.", "Be careful.", "2.5"))
    assert "Nothing is running" in nightlab("stop", cwd=lab).stdout


def test_the_curve_is_drawn_against_the_whole_budget():
    assert plot([(0, 3.0), (5, 1.0)], budget=10, width=4) == ["3.0000  █  ", *["        █  "] * 4, "1.0000  █▁▁"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_experiment_is_run_again(lab, tmp_path, stop):
    command = ("run", "--agent", agent_doing(tmp_path, setting(1, "SECONDS")), "--experiments", 1)
    with started(*command, cwd=lab, stderr=subprocess.PIPE) as night:
        assert any("run 1" in line for line in night.stderr)
        wait_until(lambda: running_script(night.pid))
        night.send_signal(stop)
        assert night.wait(20) == (-stop if stop == signal.SIGKILL else 0)
    assert len(rows(lab)) == 1
    nightlab(*command, cwd=lab)
    assert [row[4] for row in rows(lab)] == ["baseline", "seconds 1"]


def test_kills_at_random_moments_lose_nothing(tmp_path):
    assert kill_again_and_again(make_lab(tmp_path, INSTANT, ""), kills=8, seed=1) == []


def test_an_interruption_at_a_random_moment_ends_a_night_or_a_try_cleanly(tmp_path):
    assert interrupt_again_and_again(make_lab(tmp_path, INSTANT, ""), count=3, seed=1) == []


def test_a_night_runs_alone_and_outlasts_its_terminal(lab, tmp_path, monkeypatch):
    keeper = tmp_path / ("caffeinate" if sys.platform == "darwin" else "systemd-inhibit")
    keeper.write_text(f"#!/bin/sh\necho $$ > {tmp_path}/awake; exec sleep 600")
    keeper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    terminal, screen = pty.openpty()
    with started("run", cwd=lab, stdout=screen, stderr=screen) as night:
        wait_until(lambda: rows(lab))
        assert f"pid {night.pid}" in nightlab("run", cwd=lab, status=2).stderr
        os.close(terminal)
        night.send_signal(signal.SIGHUP)
        before = len(rows(lab))
        wait_until(lambda: len(rows(lab)) >= before + 2)
        assert psutil.pid_exists(awake := int((tmp_path / "awake").read_text()))
        nightlab("stop", cwd=lab)
        assert night.wait(5) == 0
    assert not psutil.pid_exists(awake)


def test_stale_git_locks_block_nothing(lab):
    nightlab("run", "--tag", "t", "--experiments", 0, cwd=lab)
    for name in ("index", "HEAD", "packed-refs", "refs/heads/autoresearch/t"):
        (lab / f".git/{name}.lock").touch()
    nightlab("run", "--tag", "t", "--agent", "cmd:" + setting(0.9), "--experiments", 1, cwd=lab)
    assert "STRENGTH = 0.9" in git(lab, "show", "autoresearch/t:train.py")


@pytest.mark.parametrize("room", [0, 8, 24, 60])
def test_a_full_disk_ends_the_night_with_a_message_and_it_resumes(tmp_path, room):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("can't mount a small disk")
    try:
        lab = make_lab(tmp_path / "lab", INSTANT, "```search\nstrength: {low: 0.1, high: 1.0}\n```")
        nightlab("run", "--tag", TAG, "--experiments", 1, cwd=lab.root)
        (tmp_path / "ballast").write_bytes(bytes(max(0, shutil.disk_usage(tmp_path).free - 1024 * room)))
        complaint = nightlab("run", "--tag", TAG, cwd=lab.root, status=2).stderr.splitlines()
        assert re.search("No space left|disk is full|Out of diskspace|couldn't write", " ".join(complaint)), complaint
        (tmp_path / "ballast").unlink()
        count = len(rows(lab.root)) + 1
        nightlab("run", "--tag", TAG, "--experiments", count, cwd=lab.root)
        assert (len(rows(lab.root)), disagreements(lab)) == (count + 1, [])
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize("is_broken", [False, True])
def test_after_ten_crashes_only_the_incumbent_s_failure_ends_the_night(lab, tmp_path, is_broken):
    fuse = tmp_path / "fuse"
    commit_script(lab, f"import os\nassert not os.path.exists('{fuse}')\n" + SCRIPT)
    crashes = [f"echo 'raise SystemExit({n})' >> train.py; echo crash {n}" for n in range(1, 12)]
    crashes[5] += f"; touch {fuse}" * is_broken
    command = ("run", "--agent", agent_doing(tmp_path, *crashes), "--experiments", 11, "--budget", 60)
    done = nightlab(*command, cwd=lab, status=2 if is_broken else 0)
    statuses = [run.status for run in ledger_runs(lab)]
    assert statuses[statuses.index("crash") :] == ["crash"] * 10 + ["repeat", "crash"] * (not is_broken)
    assert ("the incumbent too failed" in done.stderr) == is_broken


def test_an_audit_says_that_the_nights_data_is_gone(lab, tmp_path):
    data = shutil.copytree(os.environ["NIGHTLAB_DATA"], tmp_path / "moved")
    nightlab("run", "--experiments=0", "--data", data, cwd=lab)
    shutil.rmtree(data)
    assert f"{data} is no longer there" in nightlab("audit", cwd=lab, status=2).stderr


def test_the_audit_scores_the_test_split_on_fresh_seeds_with_empty_caches(lab, tmp_path, arena):
    fresh = "import os\nif session.rules.seed > 99: os.makedirs(os.environ['TRITON_CACHE_DIR'] + '/once')\n"
    noisy = SCRIPT.replace("logits = STRENGTH *", "logits = (STRENGTH + (1 + session.rules.seed % 997) / 1.01e5) *")
    commit_script(lab, noisy.replace("SECONDS = 0\n", "SECONDS = 0\n" + fresh))
    assert "no night" in nightlab("audit", cwd=lab, status=2).stderr
    flags = ("--budget", 7, "--seed", 1, "--agent", agent_doing(tmp_path, setting(0.9), "true"))
    nightlab("run", "--experiments", 0, *flags, cwd=lab)
    assert "nothing to audit" in nightlab("audit", cwd=lab, status=2).stderr
    nightlab("run", "--experiments", 1, *flags, cwd=lab)
    audit = json.loads(nightlab("audit", "--json", "--cache", tmp_path / "new", cwd=lab).stdout)

    on_test = judge(SCRIPT.encode(), replace(arena, split="test")).val_bpb
    assert on_test != pytest.approx(float(rows(lab)[0][1]), abs=1e-4)
    assert all(on_test - 0.01 < score <= on_test for score in audit["baseline"])
    assert len({*audit["baseline"], *audit["best"]}) > 3
    assert audit["gain"] == pytest.approx(statistics.mean(audit["baseline"]) - statistics.mean(audit["best"]))
    assert 0 < audit["margin"] < audit["gain"] == pytest.approx(audit["claimed"], rel=0.2)
    assert "confirms a gain" in nightlab("board", cwd=lab).stdout
    nightlab("run", "--experiments", 2, *flags, cwd=lab)
    assert not any(f"{score:.6f}" in (tmp_path / "agent/prompts/1").read_text() for score in audit["best"])


@pytest.mark.parametrize(("size", "t"), [(2, 4.3027), (3, 2.7764), (16, 2.0423)])
def test_the_interval_is_student_s(size, t):
    sample = [float(n) for n in range(size)]
    gain, margin = difference([each + 5 for each in sample], sample)
    assert (gain, margin) == (5, pytest.approx(t * statistics.stdev(sample) * math.sqrt(2 / size), rel=1e-4))


def test_a_night_that_reaches_its_hours_ends_with_an_audit(lab):
    flags = ("--budget", 0.5, "--seed", 1)
    nightlab("run", "--experiments", 3, *flags, cwd=lab)  # so that there is a gain, however slow the machine
    done = nightlab("run", "--hours", 20 / 3600, *flags, cwd=lab)
    assert "confirms a gain" in done.stdout, done.stderr
    assert "nightlab audit" not in done.stdout
