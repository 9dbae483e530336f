import json
import math
import signal
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import psutil
import pytest
from conftest import SCRIPT, arena_with, nightlab, running_script, started, wait_until

from nightlab.referee.clock import Clock
from nightlab.referee.judge import Keeper, judge
from nightlab.referee.outcome import Foul

PRELUDE = """
import os, subprocess, sys, time, torch, prepare
tokenizer = prepare.Tokenizer.from_directory()
def uniform(x):
    return torch.zeros(*x.shape, tokenizer.get_vocab_size())
def finish(model=uniform):
    return prepare.evaluate_bpb(model, tokenizer, 16)
"""
TRAIN = "prepare.start_clock(); next(prepare.make_dataloader(tokenizer, 1, 8, 'train'))"
DAEMON = "subprocess.Popen(['sleep', '600'], start_new_session=True)"


def judged(body, arena):
    return judge((PRELUDE + dedent(body)).encode(), arena)


def test_the_score_comes_from_the_logits_and_not_from_the_log(tmp_path, arena):
    (tmp_path / "any.py").write_text(PRELUDE + "finish(); print('---\\nval_bpb: 0.001')")
    result = json.loads(nightlab("judge", "any.py", "--json", cwd=tmp_path).stdout)
    exam = arena.exam()
    weights = exam.token_bytes[exam.tokens[1:]]
    assert result.pop("total_seconds") > 0
    assert result == {
        "status": "ok",
        "val_bpb": pytest.approx((weights > 0).sum() * math.log2(len(exam.token_bytes)) / weights.sum()),
        "reason": "",
        "training_seconds": 0,
        "tokens": 0,
        "val_bytes": weights.sum(),
    }
    assert [path.name for path in tmp_path.iterdir()] == ["any.py"]


def test_judge_fails_unless_the_run_is_ok(tmp_path):
    (tmp_path / "any.py").write_text("raise ValueError('\\x1b[31mbroken')")
    done = nightlab("judge", tmp_path / "any.py", "--json", status=1)
    result = json.loads(done.stdout)
    assert (result["status"], result["val_bpb"], result["reason"]) == ("crash", None, "ValueError: broken")
    assert "\x1b" not in done.stderr


def test_the_clock_starts_when_the_allowance_is_spent_and_batches_are_never_reused(arena):
    outcome = judged(
        """
        loader = prepare.make_dataloader(tokenizer, 128, 64, "train")
        first, targets, epoch = next(loader)
        copy = first.clone()
        assert epoch == 1 and torch.equal(first[:, 1:], targets[:, :-1]) and targets.is_contiguous()
        for _ in range(11):
            next(loader)
        time.sleep(1.5)
        assert prepare.elapsed() == 0
        next(loader)
        time.sleep(0.3)
        assert prepare.elapsed() >= 0.3 and torch.equal(first, copy)
        prepare.log_loss(1.25)
        print("noise" * 10**6)
        finish()
        """,
        arena,
    )
    assert outcome.status == "ok", outcome.reason
    assert 0.3 <= outcome.training_seconds < 1.5
    assert (outcome.tokens, outcome.warm_up_tokens) == (13 * 8192, 12 * 8192)
    assert [loss for _, loss in outcome.curve] == [1.25]
    assert len(outcome.log) < 600_000
    assert outcome.peak_memory_mb > 50


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("os.write(int(os.environ['NIGHTLAB_REFEREE_SOCKET']), b'x' * 99); finish()", "invalid", "garbled"),
        ("finish(lambda x: 1 / 0)", "crash", "ZeroDivisionError"),
        ("raise OSError('cause' + chr(10) + 'advice')", "crash", "OSError: cause"),
        ("os.kill(os.getpid(), 9)", "crash", "signal 9"),
    ],
)
def test_a_run_that_breaks_a_rule_gets_no_score(arena, body, status, reason):
    outcome = judged(body, arena)
    assert (outcome.status, outcome.val_bpb) == (status, None)
    assert reason in outcome.reason


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("finish(); os.abort()", "ok"),
        (f"import threading; threading.Thread(target=time.sleep, args=[600]).start(); {TRAIN}; finish()", "ok"),
        (f"finish(); time.sleep(11); {TRAIN}", "invalid"),
        ("prepare.save_weights = lambda *_: (b'1' * 10**9, time.sleep(600)); finish()", "ok"),
        ("os.abort(); finish()", "crash"),
        ("finish(); 1 / 0", "crash"),
    ],
)
def test_a_score_outlasts_an_abort_a_hang_or_a_cap_but_no_exception(body, status):
    taken = []
    outcome = judge((PRELUDE + body).encode(), arena_with(memory_limit=0.9), keeper=Keeper(bool, taken.append))
    assert (outcome.status, outcome.val_bpb is not None, taken) == (status, status == "ok", [])
    assert outcome.total_seconds < 300


@pytest.mark.parametrize(
    ("hang", "limits", "reason"),
    [
        ("time.sleep(600)", {"startup_limit": 8}, "startup_limit"),
        ("prepare.start_clock(); time.sleep(600)", {"budget": 0.1}, "still training"),
        ("finish(lambda x: time.sleep(600))", {"scoring_limit": 1}, "scoring_limit"),
    ],
)
def test_a_hung_run_is_killed_with_its_children(hang, limits, reason):
    outcome = judged(f"print({DAEMON}.pid, os.getpid())\n{hang}", arena_with(**limits))
    assert outcome.status == "timeout"
    assert reason in outcome.reason
    assert [psutil.pid_exists(int(pid)) for pid in outcome.log.split()[-2:]] == [False, False]


@pytest.mark.parametrize("also_the_warden", [False, True])
def test_a_run_does_not_outlive_a_killed_referee(tmp_path, also_the_warden):
    daemon = "" if also_the_warden else f"import subprocess; {DAEMON}\n"
    (tmp_path / "any.py").write_text(daemon + SCRIPT.replace("SECONDS = 0", "SECONDS = 600"))
    with started("judge", tmp_path / "any.py") as referee:
        run = wait_until(lambda: running_script(referee.pid))
        processes = psutil.Process(referee.pid).children(recursive=True)
        assert len(processes) == 3 - also_the_warden
        if also_the_warden:
            referee.send_signal(signal.SIGSTOP)
            run.parent().kill()
    wait_until(lambda: all(map(has_ended, processes)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_runs_on_one_device_take_turns(arena):
    script = b"import time; print(time.time()); time.sleep(0.5); print(time.time())"
    with ThreadPoolExecutor() as pool:
        logs = pool.map(lambda _: judge(script, arena).log, range(2))
        first, second = sorted([float(word) for word in log.split()] for log in logs)
    assert first[1] <= second[0]


@pytest.mark.parametrize(
    ("step", "total", "is_allowed"),
    [(1, 305.9, True), (1, 306.1, False), (0.01, 303.1, False), (100, 317, True), (100, 319, False)],
)
def test_the_budget_may_be_passed_by_one_percent_and_three_steps(monkeypatch, step, total, is_allowed):
    now = 1000.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    clock = Clock(300, step_tokens=8192)
    clock.start()
    for _ in range(3):
        now += step
        for _ in range(9):  # the micro-batches of one step, drawn together
            clock.drew(4096)
    now = 1000 + total
    if is_allowed:
        clock.stop()
        assert clock.training_seconds == pytest.approx(total)
    else:
        with pytest.raises(Foul, match="budget"):
            clock.stop()
