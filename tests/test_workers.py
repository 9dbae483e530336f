"""The loop with many workers, whose order of finishing the tests choose. test_cluster.py has real ones."""

import itertools
import math
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
from conftest import rows, wait_until
from hypothesis import given
from hypothesis import strategies as st
from mock_agents import block, mock_chat
from mock_servers import Say

from bench.labs import TAG, disagreements
from bench.simulated_night import World, keeps_in_time
from nightlab.agents.agent import Unavailable
from nightlab.agents.checking import Busy
from nightlab.device import Device, Turn, take_turn
from nightlab.files import write_atomically
from nightlab.lab import Lab
from nightlab.night.audit import audit, audit_seconds
from nightlab.night.briefing import brief_of
from nightlab.night.loop import run_night
from nightlab.night.night import open_night
from nightlab.night.observations import Observation, history_of
from nightlab.night.repository import Repository
from nightlab.night.setbacks import PATIENCE, Setbacks
from nightlab.record.board import Board
from nightlab.record.ledger import Edit, experiments
from nightlab.referee.outcome import Outcome
from nightlab.settings import load_settings
from nightlab.workers.crew import MOST_LOSSES, Crew
from nightlab.workers.worker import Job, Lost


class Scorer:
    """Scores the instant script by its text: lower for more STRENGTH and more LABEL. SECONDS holds it back."""

    def __init__(self, name, gates):
        self.name, self.gates, self.jobs = name, gates, []

    def judge(self, job):
        self.jobs.append(job)
        knobs = {}
        for line in job.script.decode().splitlines():
            if line.startswith(("STRENGTH =", "LABEL =")):
                exec(line, knobs)
        if gate := self.gates.pop(job.description, None):
            assert gate.wait(60)
        if b"1 / 0" in job.script:
            return Outcome("crash", reason="ZeroDivisionError", total_seconds=1)
        return Outcome("ok", 2 - knobs["STRENGTH"] - knobs["LABEL"] / 100, training_seconds=1, total_seconds=1)

    def training(self):
        return None


@contextmanager
def night_of(lab, count, gates=None, **flags):
    """The loop, git and the ledger are real."""
    with open_night(Lab(lab), load_settings(lab, **flags), TAG) as night:
        night.crew = Crew()
        night.workers = [Scorer(f"w{number}", gates if gates is not None else {}) for number in range(count)]
        for worker in night.workers:
            threading.Thread(target=night.crew.serve, args=(worker,), daemon=True).start()
        night.crew.wait_for_workers(60, count)
        try:
            yield night
        finally:
            night.crew.dismiss()


def edit(night, description, old, new, **more):
    return Edit("cmd", night.script.replace(old.encode(), new.encode()), night.script, description, **more)


def race(night, gates, slow, quick):
    """Starts both on the baseline, and lets the second end first."""
    for _ in range(3):
        night.start_repeat()
        night.finish()
    gates[slow[0]] = gate = threading.Event()
    night.start(edit(night, *slow))
    night.start(edit(night, *quick))
    wait_until(lambda: night.collect(""))
    gate.set()
    return night.finish()


STRONGER = ("stronger", "STRENGTH = 0.5", "STRENGTH = 0.7")


@pytest.mark.parametrize(
    ("late", "first", "kept"),
    [
        (("label 5", "LABEL = 0", "LABEL = 5"), "overtaken", [b"STRENGTH = 0.7", b"LABEL = 5"]),
        (("strongest", "STRENGTH = 0.5", "STRENGTH = 0.9"), "overtaken", [b"STRENGTH = 0.9"]),
        (("a little stronger", "STRENGTH = 0.5", "STRENGTH = 0.6"), "discard", [b"STRENGTH = 0.7"]),
        (("label -5", "LABEL = 0", "LABEL = -5"), "discard", [b"STRENGTH = 0.7", b"LABEL = 0"]),
    ],
)
def test_a_late_run_is_judged_against_its_parent_and_a_winner_is_measured_again(lab, late, first, kept):
    gates = {}
    with night_of(lab, 2, gates) as night:
        run = race(night, gates, late, STRONGER)
        assert (run.status, run.behind) == (first, 1)
        assert [trial.val_bpb for trial in brief_of(night, "").trials][-1] == run.val_bpb
        assert (run.change, run.level) == pytest.approx((run.val_bpb - 1.5, 1.3), abs=1e-4)
    with night_of(lab, 2, agent="cmd:false") as night:  # a stop in between loses nothing
        run_night(night, 2, 1e6)
        assert all(line in night.script for line in kept)
        assert [row[4] for row in rows(lab)] == ["baseline", "stronger", late[0]]
        assert night.ledger.under_way(TAG) == []
    assert disagreements(Lab(lab)) == []


def test_gains_that_do_not_add_up_are_not_kept(lab):
    gates = {}
    with night_of(lab, 2, gates, agent="cmd:false") as night:
        race(night, gates, ("rival", "LABEL = 0", "LABEL = 5 if STRENGTH < 0.6 else -5"), STRONGER)
        run_night(night, 2, 1e6)
        assert [run.status for run in night.runs if run.description == "rival"] == ["overtaken", "discard"]


def test_a_repair_keeps_every_number_and_the_board_names_the_incumbent(lab):
    with night_of(lab, 1) as night:
        night.start_repeat()
        night.finish()
        night.start(edit(night, "broken", "LABEL = 0", "LABEL = 5\n1 / 0"))
        crash = night.finish()
        night.start(edit(night, *STRONGER))
        night.finish()
        night.start(edit(night, "mended", "LABEL = 0", "LABEL = 5", repairs=crash.id))
        mended = night.finish()
        assert [run.description for run in experiments(night.runs)] == ["baseline", "mended", "stronger"]
        assert f"incumbent {mended.commit[:7]}" in Board.of_night(night.ledger, TAG).as_text()
    assert disagreements(Lab(lab)) == []


def test_no_worker_waits_for_a_slow_one_and_search_repeats_nothing(lab):
    class FirstEditWaits(dict):
        gate, others = threading.Event(), queue.SimpleQueue()

        def pop(self, description, default):
            if description.startswith("strength"):
                self.others.put(description)
                if self.others.qsize() == 10:
                    self.gate.set()
                return self.gate if self.setdefault("first", description) == description else None

    with night_of(lab, 4, FirstEditWaits(), seed=1) as night:
        run_night(night, 10, 1e6)
        assert len(rows(lab)) == 11
        assert all(run.total_seconds for run in night.runs)
        assert len({job.seed for worker in night.workers for job in worker.jobs}) == len(night.runs)

        result = audit(night.runs, night.git, night.crew, night.broadcast, 3)
        assert (result.baseline, len(result.best)) == ([1.5] * 3, 3)
        assert sum(any(job.split == "test" for job in worker.jobs) for worker in night.workers) > 1
        assert audit_seconds(night.runs, 3, 1) == pytest.approx(6 * audit_seconds(night.runs, 3, 6))
        assert audit_seconds(night.runs, 3, 6) < 5 < audit_seconds([replace(night.runs[0], has_compiled=True)], 3, 6)


def test_an_agent_gets_a_request_for_each_worker_and_max_cost_holds(lab, tmp_path):
    prompts, together = [], threading.Event()

    def reply(request):
        prompts.append(str(request))
        label = -len(prompts)
        if len(prompts) == 5:  # the check, and one for each worker
            together.set()
        assert label == -1 or together.wait(30)
        return Say(block("LABEL = 0", f"LABEL = {label}") + f"Change: label {label}", (2000, 100))

    prices = {"input_price": 10, "output_price": 1, "max_cost": 0.9}
    with mock_chat(tmp_path, reply), night_of(lab, 4, agent="chat", budget=60, **prices) as night:
        run_night(night, None, float("inf"))
        made = [run for run in night.runs if run.proposer == "chat"]
        assert len(made) == len(prompts) - 1 > 8
        assert len(made) * 0.0201 <= night.ledger.spent(TAG) <= 0.9
    assert any("rank 3 different ideas" in prompt for prompt in prompts)


def test_a_script_that_takes_its_workers_down_is_blamed_in_the_end():
    class Doomed(Scorer):
        def judge(self, job):
            raise Lost("Gone.", in_a_run=self.name != "idle")

    crew = Crew()
    crew.start(job := Job(b"", "deadly", None))
    for name in ["idle"] * 5 + ["busy"] * MOST_LOSSES:
        assert not any(crew.wait(0) for _ in range(3))
        crew.serve(Doomed(name, {}))
    result = wait_until(lambda: crew.wait(0))
    assert (result.job, result.outcome.status, crew.size) == (job, "crash", 0)


def test_runs_take_turns_only_where_their_cores_or_gpus_overlap():
    def cpu(*cores):
        return Device("cpu", "", str(cores[0]), cores)

    held = [take_turn(each) for each in (cpu(100, 101), cpu(102), Device("cuda", "", "a"), Device("cuda", "", "b"))]
    assert not Turn("cpu", [99, 101]).take(waits=False)
    take_turn(cpu(99)).release()  # which the failed attempt has let go
    with ThreadPoolExecutor() as pool:
        manual = pool.submit(take_turn, cpu(100, 101, 102))
        for turn in held[:2]:
            with pytest.raises(TimeoutError):
                manual.result(0.15)
            turn.release()
        manual.result(10).release()


@pytest.mark.parametrize(
    ("ours", "theirs", "insist", "merged"),
    [
        (b"a=1\nb=0\nc=0\n", b"a=0\nb=2\nc=0\n", False, b"a=1\nb=2\nc=0\n"),
        (b"a=1\nb=1\nc=0\n", b"a=0\nb=2\nc=0\n", False, None),
        (b"a=1\nb=1\nc=0\n", b"a=0\nb=2\nc=0\n", True, b"a=1\nb=2\nc=0\n"),
        (b"a=1\nb=0\nc=0\nd=1\n", b"a=2\nb=0\nc=0\n", True, b"a=2\nb=0\nc=0\nd=1\n"),
    ],
)
def test_changes_to_neighbouring_lines_merge(tmp_path, ours, theirs, insist, merged):
    assert Repository(tmp_path).merge(b"a=0\nb=0\nc=0\n", ours, theirs, insist) == merged


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), max_size=30))
def test_each_run_stands_in_the_history_of_its_own_parent(steps):
    finished, keeps = [Observation(0, "repeat")], 0
    for is_keep, lag in steps:  # a run's score is the number of the incumbent that it speaks of
        keeps, behind = keeps + is_keep, 0 if is_keep else min(lag, keeps)
        finished.append(Observation(keeps - behind, "keep" if is_keep else "discard", behind))
    for behind in range(keeps + 1):
        scores = [run.val_bpb for run in history_of(finished, behind)]
        assert scores == sorted(run.val_bpb for run in finished if run.val_bpb <= keeps - behind)


def test_simulated_workers_gain_faster_and_keep_only_what_helps():
    world = World([0.01] * 9 + [-0.01], noise=0.0001, runs=12)
    one, many = ([keep for seed in range(10) for keep in keeps_in_time(world, seed, count)] for count in (1, 8))
    assert len(many) > 3 * len(one) > 0
    assert all(gain > 0 for _, gain in many)


def test_a_broken_worker_is_retired_and_the_night_goes_on(lab):
    with night_of(lab, 2) as night:
        run_night(night, 1, 1e6)
    with night_of(lab, 2) as night:  # resumed, and nothing scores until it is retired
        sound, broken = night.workers
        sound.judge = lambda job, judge=sound.judge: (wait_until(lambda: night.crew.size == 1), judge(job))[1]
        broken.judge = lambda job: Outcome("crash", reason="CUDA error: uncorrectable ECC error", total_seconds=1)
        run_night(night, 12, 1e6)
        assert night.crew.size == 1 and len(rows(lab)) == 13
        assert sum(run.val_bpb is None and run.total_seconds > 0 for run in night.runs) == 2


def test_a_winner_that_waits_outlasts_another_keep_on_its_line(lab):
    gates = {}
    with night_of(lab, 3, gates, agent="cmd:false") as night:
        race(night, gates, ("label 5", "LABEL = 0", "LABEL = 5"), STRONGER)
        night.start(edit(night, "label 1", "LABEL = 0", "LABEL = 1"))
        assert night.finish().status == "keep"
        run_night(night, 2, 1e6)
        assert b"LABEL = 5" in night.script and b"STRENGTH = 0.7" in night.script


def test_lines_that_have_moved_are_not_merged_by_their_numbers(tmp_path):
    base, ours, theirs = b"a=0\nb=0\nc=0\nd=0\n", b"import x\na=0\nb=0\nc=0\n", b"a=0\nb=0\nc=9\nd=0\n"
    assert Repository(tmp_path).merge(base, ours, theirs, True) == b"import x\n" + theirs


def test_no_seed_comes_twice_when_runs_end_out_of_order_and_the_night_resumes(lab):
    with night_of(lab, 3, seed=100) as night, night.crew.cancelling():
        for each in night.workers:
            each.judge = lambda job, judge=each.judge: (job.seed == 102 or job.cancelled.wait(9), judge(job))[1]
        for _ in range(3):
            night.start_repeat()
        wait_until(lambda: night.collect(""))
    with night_of(lab, 3, seed=100) as night:
        run_night(night, 1, 1e6)
        assert min(job.seed for worker in night.workers for job in worker.jobs) == 103


def test_an_audit_that_meets_its_deadline_reports_the_pairs_that_ended(lab):
    with night_of(lab, 2, gates := {}) as night:
        race(night, gates, ("label -5", "LABEL = 0", "LABEL = -5"), STRONGER)
        count = itertools.count()
        for each in night.workers:
            each.judge = lambda job, judge=each.judge: (next(count) < 5 or job.cancelled.wait(9), judge(job))[1]
        result = audit(night.runs, night.git, night.crew, night.broadcast, 3, time.time() + 2)
    assert (result.baseline, result.best) == ([1.5] * 2, [1.3] * 2)


def test_open_requests_never_hold_most_of_the_money(lab, tmp_path):
    asked, held = [], []

    def reply(request):
        asked.append(number := len(asked))
        if number:
            time.sleep(0.5)
            held.append(night.ledger.spent(TAG))
        return Say(block("LABEL = 0", f"LABEL = {-number}") + f"Change: label {-number}", (20, 10))

    prices = {"input_price": 10, "output_price": 1, "max_cost": 0.6}
    with mock_chat(tmp_path, reply), night_of(lab, 8, agent="chat", budget=60, **prices) as night:
        run_night(night, 8, 1e6)
    assert 0.06 < max(held) <= 0.16 and len(rows(lab)) == 9


def test_a_model_on_this_machine_never_thinks_during_a_run(lab, tmp_path, monkeypatch):
    beside, numbers = [], itertools.count()

    def reply(request):
        for _ in range(10):
            beside.extend(night.running)
            time.sleep(0.03)
        label = next(numbers)
        return Say(block("STRENGTH = 0.5", f"STRENGTH = 0.{5 - label}") + f"Change: weaker {label}")

    with mock_chat(tmp_path, reply):
        monkeypatch.delenv("NIGHTLAB_AGENT_SHARES_DEVICE")
        with night_of(lab, 1, agent="chat", budget=0.01) as night:
            night.workers[0].judge = lambda job, judge=night.workers[0].judge: (time.sleep(0.2), judge(job))[1]
            run_night(night, 3, 1e6)
    assert beside == [] and [row[4] for row in rows(lab)] == ["baseline", "weaker 1", "weaker 2", "weaker 3"]


def test_saving_the_brief_again_and_again_does_not_use_up_max_cost(lab, tmp_path):
    prompts = []

    def reply(request):
        prompts.append(str(request))
        for save in range(6 * (len(prompts) == 2)):
            write_atomically(lab / "program.md", f"Draft {save}".encode())
            night.crew.wake()
            time.sleep(0.2)
        return Say(block("LABEL = 0", f"LABEL = {len(prompts)}") + f"Change: label {len(prompts)}", (2000, 100))

    prices = {"input_price": 10, "output_price": 1, "max_cost": 5}
    with mock_chat(tmp_path, reply), night_of(lab, 1, agent="chat", budget=60, **prices) as night:
        run_night(night, 1, 1e6)
        assert night.ledger.spent(TAG) == pytest.approx(3 * 0.0201)
    assert "Draft 5" in prompts[2] and rows(lab)[1][4] == "label 3"


@pytest.mark.parametrize(("refusal", "is_hopeless"), [(Unavailable, True), (Busy, False)])
def test_an_empty_account_is_given_up_and_a_quota_is_waited_for(refusal, is_hopeless):
    setbacks = Setbacks()
    for _ in range(PATIENCE):
        setbacks.note_failure(refusal("No.", time.time() + 3600), asked=math.inf)
    assert setbacks.is_hopeless == is_hopeless
