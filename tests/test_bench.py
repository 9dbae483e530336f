import math

import pytest
from conftest import ROOT

from bench.ablate import ABLATIONS, without
from bench.common import report
from bench.race import time_to_reach


@pytest.mark.parametrize(("goal", "seconds"), [(1.5, 20), (1.6, 10), (1.9, 10), (1.4, 40), (1.0, math.inf)])
def test_time_to_a_score_is_interpolated_and_never_extrapolated(goal, seconds):
    assert time_to_reach(goal, {10: 1.6, 40: 1.4, 300: 1.2}) == pytest.approx(seconds)


def test_a_missed_target_is_reported_as_missed(capsys):
    assert [report("x", [1, 3], least=2), report("x", [1, 3], most=1.9)] == [True, False]
    assert capsys.readouterr().out.count("MISSED") == 1


@pytest.mark.parametrize("name", ABLATIONS)
def test_each_ablation_still_changes_train_py(name):
    script = (ROOT / "train.py").read_bytes()
    assert without(name, script, "cpu") != script
