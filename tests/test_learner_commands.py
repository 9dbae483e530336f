import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from conftest import ROOT, git, nightlab, started, wait_until
from learners import CPU, TINY_FLAGS, files_of, learner_command, put, sums, words

from nightlab.device import find_device, take_turn
from nightlab.errors import LabError
from nightlab.learner.learner import Learner
from nightlab.learner.memory import Memory
from nightlab.learner.reading import Reading
from nightlab.learner.store import for_looking, for_saving, read_manifest


def read(*arguments):
    return json.loads(learner_command("read", *arguments, "--json").stdout)


def info(weights):
    return json.loads(learner_command("info", "--weights", weights, "--json").stdout)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    files = {"old/words/a.txt": words(20_000), "old/more words/a.txt": words(10_000, 1), "sums.txt": sums(24_000)}
    return put(tmp_path_factory.mktemp("texts"), files)


@pytest.fixture(scope="module")
def first(texts, tmp_path_factory):
    weights = tmp_path_factory.mktemp("first") / "weights"
    return weights, read(texts / "old", "--weights", weights, "--save", "--seed", 0, *TINY_FLAGS)


@pytest.fixture
def weights(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "my wëights")


def load_everything(weights, cache):
    with for_looking(weights, cache) as store:
        for snapshot in (store.manifest.best, store.manifest.latest):
            learner = Learner.restore(snapshot, store, CPU)
            assert Memory.load(store).held_out
            experts = [learner.pool.fetch(id) for id in learner.pool.row_of]
    return learner, experts


def test_a_first_read_gains_grows_and_has_nothing_to_forget(first, tmp_path, monkeypatch):
    weights, outcome = first
    assert outcome["gain"] > 4 and outcome["forgetting"] is None and outcome["is_finished"]
    assert (weights / "learner.png").read_bytes().startswith(b"\x89PNG")
    facts = info(weights)
    assert facts["bytes_read"] == pytest.approx(outcome["bytes"], abs=20) and 25_000 < outcome["bytes"] < 30_000
    assert facts["births"] > 0 and facts["parameters"] - facts["resident_parameters"] == (4 + facts["births"]) * 1536
    monkeypatch.chdir(tmp_path)
    shown = learner_command("info", "--weights", weights).stdout
    assert f"{facts['parameters']:,}" in shown and "more words" in shown and "quotes what it has read" in shown
    assert (tmp_path / "learner.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "learner.png").write_bytes(b"mine")
    with pytest.raises(LabError, match="not nightlab's"):
        learner_command("info", "--weights", weights)


def test_text_named_as_held_out_is_scored_and_never_read(tmp_path):
    put(tmp_path, {"given/sums/a.txt": sums(4000), "held/sums/b.txt": sums(2000, 1)})
    flags = ("--held-out", tmp_path / "held", "--weights", tmp_path / "w", "--save", "--seed=0", *TINY_FLAGS)
    outcome = read(tmp_path / "given", *flags)
    assert outcome["bytes"] == pytest.approx(4000, abs=2) and outcome["gain"] > 2
    with for_looking(tmp_path / "w", tmp_path / "cache") as store:
        memory = Memory.load(store)
    assert sum(map(len, memory.held_out["sums"])) == 2000
    assert all(each in sums(2000, 1) for each in memory.held_out["sums"])
    assert all(each in sums(4000) for each in memory.reservoir["sums"])
    assert len(learner_command("write", "1 + ", "--best", "--bytes=9", "--weights", tmp_path / "w").stdout) == 14


def test_a_subject_of_a_few_words_does_not_sway_the_gain(texts, weights, tmp_path):
    put(tmp_path, {"stray.txt": random.Random(0).randbytes(50).hex().encode()})
    outcome = read(texts / "sums.txt", tmp_path / "stray.txt", "--weights", weights)
    gains = {each["subject"]: each["before"] - each["after"] for each in outcome["subjects"] if each["is_given"]}
    assert 0 < abs(outcome["gain"] - gains["sums"]) < 0.03 * abs(gains["stray"] - gains["sums"])


def test_a_dry_run_that_waits_for_the_device_scores_the_weights_as_they_then_are(texts, weights):
    turn = take_turn(find_device("cpu"))
    arguments = ("learner", "read", texts / "sums.txt", "--weights", weights, "--minutes=0", "--json", *TINY_FLAGS)
    with started(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert any("Waiting for another run" in line for line in process.stderr)
            shutil.rmtree(weights)
        finally:
            turn.release()
        assert json.loads(process.communicate(timeout=120)[0])["forgetting"] is None


def test_a_dry_run_changes_no_stored_byte_and_says_what_got_worse(texts, weights):
    before, careless = files_of(weights), ["--set=replay=0", "--set=later_trunk=1", "--set=later_rate=1"]
    shown = learner_command(
        *("read", texts / "sums.txt", "--weights", weights, *careless),
        *("--set=cached=0", "--set=save_minutes=0.005", "--set=revert_factor=99", "--sample-every=0.01"),
    )
    assert "These got worse: more words, words." in shown.stdout and "Nothing was saved" in shown.stdout
    assert files_of(weights) == before
    assert not list((weights.parent / os.environ["NIGHTLAB_CACHE"]).glob("learner/scratch-*"))
    read(texts / "sums.txt", "--weights", weights / "none", "--minutes=0", *TINY_FLAGS)
    assert not (weights / "none").exists()


def test_by_default_it_forgets_far_less_for_the_same_gain(texts, weights):
    careless = ["--set=replay=0", "--set=later_trunk=1", "--set=later_rate=1", "--set=revert_factor=99"]
    default, without = (
        read(texts / "sums.txt", "--weights", weights, "--save" if flags else "--passes=1", *flags)
        for flags in ([], careless)
    )
    assert default["gain"] > 0.8 * without["gain"] > 1
    assert default["forgetting"] < without["forgetting"] / 5
    assert default["replayed"] == pytest.approx(default["bytes"] * 2 / 3, rel=0.05)
    assert without["forgetting"] == pytest.approx(
        sum(each["after"] - each["before"] for each in without["subjects"] if each["is_known"]) / 2
    )
    assert info(weights)["recipe"]["replay"] == 0.4  # a later --set holds for its own read alone


def test_a_read_that_is_stopped_and_resumed_ends_as_one_that_was_not(texts, weights, tmp_path, monkeypatch):
    other, step, steps = shutil.copytree(weights, tmp_path / "other"), Reading.step, []
    command = (texts / "sums.txt", "--save", "--passes=2", "--weights")
    whole = read(*command, other)

    def interrupted(reading):
        steps.append(step(reading))
        if len(steps) == 150:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Reading, "step", interrupted)
    begun, ended = read(*command, weights), read(*command, weights)
    assert (begun["is_finished"], ended["is_finished"], begun["bytes"] + ended["bytes"]) == (
        False,
        True,
        whole["bytes"],
    )
    (one, ones), (two, twos) = (load_everything(each, tmp_path) for each in (weights, other))
    rises = [each["after"] - each["before"] for each in ended["subjects"] if each["subject"] != "sums"]
    assert ended["forgetting"] == pytest.approx(sum(rises) / 2)
    assert one.state.loss == two.state.loss and all(a.equal(b) for a, b in zip(ones, twos, strict=True))


def test_kill_9_at_any_moment_leaves_a_whole_model(texts, weights, tmp_path):
    """It saves after every step, and a fork of one warm process stands in for each start."""
    script = """
import os, sys, time
from nightlab.cli import main
import nightlab.learner.lesson
for line in sys.stdin:
    if (pid := os.fork()) == 0:
        import nightlab.learner.pictures as pictures
        pictures.draw_history = lambda manifest: b""
        main()
    print(pid, flush=True)
    os.waitpid(pid, 0)
    print(flush=True)
"""
    script = script.replace(
        "import nightlab.learner.lesson", "import nightlab.learner.lesson, nightlab.learner.pictures"
    )
    flags = [
        "--save",
        "--passes=999",
        "--set=save_minutes=0",
        "--set=cached=0",
        "--set=growth_every=512",
        "--set=survival=1024",
    ]
    command = [sys.executable, "-c", script, "learner", "read", texts / "sums.txt", "--weights", weights, *flags]
    dice, read_so_far = random.Random(0), []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as parent:
        for _ in range(12):
            updates = read_manifest(weights).latest.state.updates
            print(file=parent.stdin, flush=True)
            pid = int(parent.stdout.readline())
            try:
                wait_until(lambda updates=updates: read_manifest(weights).latest.state.updates > updates)
                load_everything(weights, tmp_path)  # while it is being saved to
                time.sleep(dice.uniform(0, 0.1))
            finally:
                os.kill(pid, signal.SIGKILL)
            parent.stdout.readline()
            read_so_far.append(load_everything(weights, tmp_path)[0].state.read)
    assert read_so_far == sorted(set(read_so_far))
    read(texts / "sums.txt", "--weights", weights, "--save", "--minutes=0")
    manifest, files = read_manifest(weights), weights.rglob("*.safetensors")
    assert {path.relative_to(weights).as_posix() for path in files} == manifest.files


def test_a_save_that_fails_at_any_write_leaves_the_last_one(texts, weights, tmp_path, monkeypatch):
    fsync, before = os.fsync, read_manifest(weights).latest.state.read
    for failing in range(1, 99):
        calls = iter(range(failing - 1, -999, -1))
        monkeypatch.setattr(os, "fsync", lambda file, calls=calls: fsync(file if next(calls) else -1 % 2**20))
        try:
            read(texts / "sums.txt", "--weights", weights, "--save", "--minutes=0")
            break
        except OSError:
            assert load_everything(weights, tmp_path)[0].state.read == before
    assert 8 < failing < 98


def test_divergence_goes_back_to_the_best_state_and_in_the_end_gives_up(texts, weights, monkeypatch):
    step, steps, was = Reading.step, [], info(weights)

    def poisoned(reading, every):
        steps.append(0)
        if len(steps) % every == 20:
            reading.learner.network.head.weight.data.fill_(float("nan"))
        return step(reading)

    monkeypatch.setattr(Reading, "step", lambda reading: poisoned(reading, 999))
    outcome, facts = read(texts / "sums.txt", "--weights", weights, "--save"), info(weights)
    assert outcome["reverts"] == 1 and outcome["gain"] > 1 and outcome["is_finished"]
    assert facts["pace"] < 0.8 * was["pace"] and facts["context"] == was["context"] * 3 // 4
    monkeypatch.setattr(Reading, "step", lambda reading: poisoned(reading, 21))
    with pytest.raises(LabError, match="after 3 reverts"):
        read(texts / "sums.txt", "--weights", weights, "--save")
    assert info(weights)["bytes_read"] == facts["bytes_read"]


def test_write_is_greedy_unless_sampled_and_its_text_is_inert(weights):
    def write(*flags):
        return learner_command("write", "the \x1b[2Jcat", "--weights", weights, "--bytes=80", *flags).stdout

    assert write() == write() != write("--raw") and write().startswith("the cat")
    noise = write("--temperature=99", "--seed=1")
    assert noise == write("--temperature=99", "--seed=1") != write("--temperature=99", "--seed=2")
    assert all(each in "\n\t" or not (each < " " or "\x7f" <= each <= "\x9f") for each in noise)


def test_the_kept_text_is_private_and_can_be_deleted(texts, weights):
    (text,) = [path for path in weights.rglob("*.*") if words(20_000)[5000:5100] in path.read_bytes()]
    assert text.stat().st_mode & 0o077 == 0 and str(text) == info(weights)["text_file"]
    text.unlink()
    done = learner_command("read", texts / "sums.txt", "--weights", weights, "--save", "--set=later_rate=0")
    assert "is gone" in done.stderr and abs(info(weights)["reads"][-1]["gain"]) < 0.5  # so the later rates held
    assert "not measured" in done.stdout and "their text is gone: more words, words." in done.stdout


def test_weights_among_the_files_are_neither_read_nor_committed(weights):
    git(folder := put(weights.parent, {"sums.txt": sums(999)}), "init")
    outcome = read(folder, "--weights", weights, "--minutes=0")
    assert [each["subject"] for each in outcome["subjects"] if each["is_given"]] == [folder.name]
    assert "core-" in (listed := git(folder, "status", "-uall")) and "text-" not in listed


def damage(pattern, change):
    def apply(weights):
        for path in weights.glob(pattern):
            path.write_bytes(change(path.read_bytes())) if change else path.unlink()

    return apply


@pytest.mark.parametrize(
    ("prepare", "flags", "cause"),
    [
        (damage("manifest.json", lambda old: old[:99]), [], "manifest.json is damaged"),
        (damage("manifest.json", lambda old: old.replace(b'"version": 1', b'"version": 2')), [], "has format 2"),
        (damage("manifest.json", lambda old: old.replace(b'"core-', b'"../core-')), [], "core: string should match"),
        (damage("manifest.json", None), [], "manifest.json is gone"),
        (damage("core-*", lambda old: old[:-9]), [], r"core-\w+.safetensors is damaged"),
        (damage("text-*", lambda old: old[:-9]), [], r"text-\w+.safetensors is damaged"),
        (damage("experts/*", None), [], "lacks experts/e0"),
        (None, ["--preset=full"], "of the preset small"),
        (None, ["--preset=huge"], "Choose full or small"),
        (None, ["--set=width=64"], "width=32, which can't be changed"),
        (None, ["--set=rat=1"], "no setting 'rat'"),
        (None, ["--set=rate=nan"], "rate is 'nan'"),
        (None, ["--set=resident=1"], "top_k can't be more"),
    ],
)
def test_bad_weights_and_settings_are_named_and_nothing_is_lost(texts, weights, prepare, flags, cause):
    if prepare:
        prepare(weights)
    before = files_of(weights)
    with pytest.raises(LabError, match=cause):
        read(texts / "sums.txt", "--weights", weights, "--save", *flags)
    assert {path: each for path, each in files_of(weights).items() if path.name != ".lock"} == {
        path: each for path, each in before.items() if path.name != ".lock"
    }


def test_it_saves_neither_into_a_users_folder_nor_beside_another_writer(texts, weights):
    with pytest.raises(LabError, match="new or empty folder"):
        read(texts / "sums.txt", "--weights", texts, "--save")
    with for_saving(weights), pytest.raises(LabError, match="Another `read --save`"):
        read(texts / "sums.txt", "--weights", weights, "--save")


def test_sigterm_saves_and_reports(texts, weights):
    arguments = ("learner", "read", texts / "sums.txt", "--weights", weights, "--save", "--passes=999", "--json")
    earlier = read_manifest(weights).latest.core
    with started(*arguments, stdout=subprocess.PIPE) as process:
        wait_until(lambda: read_manifest(weights).latest.core != earlier)
        time.sleep(0.5)
        process.terminate()
        outcome = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 0 and not outcome["is_finished"] and outcome["bytes"] > 0
    assert info(weights)["subjects"]["sums"] == pytest.approx(outcome["bytes"], abs=20)


def test_info_needs_no_torch(weights):
    script = (
        "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import nightlab.cli as c; c.main()"
    )
    command = [sys.executable, "-c", script, "learner", "info", "--weights", weights, "--json"]
    assert subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True).stdout.endswith("}\nFalse\n")
    assert "holds no learner" in nightlab("learner", "info", "--weights", weights / "experts", status=2).stderr
