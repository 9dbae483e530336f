import json
import random

import pytest
from learners import TINY_FLAGS, learner_command, put, sums, words

from nightlab.errors import LabError
from nightlab.learner.probe import plan
from nightlab.learner.probe.findings import Findings, Point, Result, Trial, describe_findings, wins


@pytest.fixture(scope="module")
def subjects(tmp_path_factory):
    files = {f"words {seed}.txt": words(30_000, seed) for seed in range(5)} | {
        "sums.txt": sums(30_000),
        "README": b"Notes",
    }
    return put(tmp_path_factory.mktemp("subjects"), files)


def probe(subjects, plot, *flags):
    sizes = ("--base-bytes=16000", "--seed=0", "-o", plot, "--json")
    return json.loads(learner_command("probe", subjects, *TINY_FLAGS, *sizes, *flags).stdout)


def test_the_quick_probe_sets_gain_against_forgetting_and_claims_nothing(subjects, tmp_path):
    findings = probe(subjects, tmp_path / "p.png", "--arm-bytes=8192")
    (trial,) = findings["trials"]
    arms = {(each["arm"], each["rate"]): each for each in trial["results"]}
    assert trial["subject"] == "sums" and len(findings["old"]) == 5 and findings["claims"] == {}
    assert [arms["no update", 1][name] for name in ("gain", "forgetting", "experts_touched")] == [0, 0, 0]
    assert arms["uniform", 1]["gain"] > arms["frozen trunk", 1]["gain"] > 0
    assert arms["uniform", 1]["forgetting"] > 3 * arms["replay 25%", 1]["forgetting"]
    assert trial["void"] is None and (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_with_no_path_it_builds_its_own_subjects(tmp_path):
    sizes = ("--base-bytes=1024", "--arm-bytes=1024", "-o", tmp_path / "p.png", "--json")
    findings = json.loads(learner_command("probe", *TINY_FLAGS, *sizes).stdout)
    subjects = [*findings["old"], findings["trials"][0]["subject"]]
    assert sorted(subjects) == ["arithmetic", "chess", "code", "prose"]


def test_the_full_probe_has_a_dense_arm_both_orders_and_a_recovery(subjects, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "RATES", (1,))
    flags = ("--full", "--seeds=1", "--arm-bytes=1024", "--set=survival=3000", "--new=Words 3", "--new=sums")
    findings = probe(subjects, tmp_path / "p.png", *flags)
    arms = {each["arm"]: each for each in findings["trials"][1]["results"]}
    assert len(arms) == 12 and arms["dense"]["experts_touched"] == 1
    assert arms["frozen working set"]["experts_touched"] <= 4 < arms["uniform"]["experts_touched"]
    orders = [list(each["stages"])[1:] for each in findings["sequences"]]
    assert orders == [["words 3", "sums"], ["sums", "words 3"], ["words 3", "sums"]]
    uniform = findings["sequences"][2]
    assert uniform["forgetting"] > 0.1 and uniform["recovery"] > 0 and len(uniform["stages"]["sums"]) == 6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--new=chess"], "no subject 'chess'"),
        ([], "long enough are: none"),
        ([f"--new=words {n}" for n in "0123"], "3 old subjects"),
    ],
)
def test_unfit_material_is_refused(subjects, tmp_path, flags, cause):
    with pytest.raises(LabError, match=cause):
        probe(subjects, tmp_path / "p.png", *flags)


def result(arm, gain, forgetting, rate=1, spread=0.01, dev=None):
    dice = random.Random(arm)
    noise = [dice.gauss(0, spread) for _ in range(10)]
    point = {"gain": gain, "forgetting": forgetting}
    rest = {"seed": 0, "curve": [], "stream_loss": 1, "experts_touched": 1, "seconds": 1, "worst": forgetting}
    rises = [[forgetting + side * each for each in noise for side in (1, -1)]]
    return Result(arm=arm, rate=rate, dev=Point(**point | (dev or {})), rises=rises, **point, **rest)


def test_an_arm_that_does_not_learn_cannot_win():
    trial = Trial(subject="s", results=[result("default", 0.1, -0.123), result("uniform", 1, 0.5)])
    assert trial.claims() == ["The default does not qualify."]
    findings = Findings(is_full=True, old=["o"], base_bytes=1, arm_bytes=1, trials=[trial], sequences=[])
    assert "did not learn" in describe_findings(findings) and "0.123" not in describe_findings(findings)


@pytest.mark.parametrize(("gain", "damage", "why"), [(0.29, 0.5, "no arm gained"), (1, 0.09, "forgot less than")])
def test_a_test_that_cannot_tell_arms_apart_is_void(gain, damage, why):
    trial = Trial(subject="s", results=[result("default", gain, 0), result("uniform", gain, damage)])
    assert why in trial.void and trial.claims() == []


def test_rates_are_chosen_on_dev_and_a_win_needs_a_margin_and_an_interval():
    lucky = result("uniform", 0.9, 0.01, rate=0.1, dev={"gain": 0.6})
    results = [result("default", 0.85, 0.02), lucky, result("uniform", 0.85, 0.2, rate=0.3), result("uniform", 1, 0.5)]
    trial = Trial(subject="s", results=results)
    assert (trial.matched("uniform", 0.8)[0].rate, trial.matched("uniform", 0.5)[0].rate) == (0.3, 0.1)
    assert trial.claims() == ["The default qualifies, with no forgetting.", "At matched gain it beats: uniform."]
    assert wins(results[0], result("other", 1, 0.06))
    assert not wins(results[0], result("other", 1, 0.04)) and not wins(results[0], result("other", 1, 0.06, spread=1))
