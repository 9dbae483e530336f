"""The verdict, and the belief that it rests on."""

import math
import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.simulated_night import World, read_effects, simulate
from nightlab.errors import LabError
from nightlab.night.belief import MAX_REPEATS_IN_A_ROW, believe, wants_repeat
from nightlab.night.observations import WINDOW, Observation
from nightlab.night.verdict import count_lines, decide

PRICE = 0.00002


def repeats(*scores):
    return [Observation(score, "repeat") for score in scores]


def propose(history, score, added_lines=0):
    status = decide(history, score, added_lines, PRICE).status
    history.append(Observation(score, status))
    return status


def quiet_night(noise, runs=30):
    dice = random.Random(0)
    return [Observation(dice.gauss(1, noise), "discard" if run % 3 else "repeat") for run in range(runs)]


@pytest.mark.parametrize("opening", [2, 3])
def test_without_noise_every_gain_is_kept_and_tracked(opening):
    history, best = repeats(*[2.0] * opening), 2.0
    for change in [0, 0.001, -0.05, -0.02, 0, 0.3, 0.1, 0.2, 1.0, -0.001, 0.001, -0.3, 0, -0.001]:
        assert propose(history, best + change) == ("keep" if change < 0 else "discard")
        best += min(change, 0)
        assert believe(history).level == pytest.approx(best, abs=1e-5)
    assert believe(history).gain == pytest.approx(0.372, abs=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([-0.05, -0.02, -0.001, 0, 0.001, 0.01, 0.3]), max_size=25))
def test_without_noise_the_verdict_is_greedy(changes):
    history, best = repeats(2.0, 2.0, 2.0), 2.0
    for change in changes:
        assert propose(history, best + change) == ("keep" if change < 0 else "discard")
        best += min(change, 0)


@pytest.mark.parametrize("noise", [0.0004, 0.003, 0.02])
def test_noise_is_learned_at_any_scale(noise):
    history = quiet_night(noise)
    assert believe(history).noise == pytest.approx(noise, rel=0.3)
    assert decide(history, 1 - noise, 0, PRICE).status == "discard"
    assert decide(history, 1 - 5 * noise, 0, PRICE).status == "keep"


@pytest.mark.parametrize("kind", ["discard", "repeat"])
@pytest.mark.parametrize("score", [1.03, 1.3, 3.0, 1e6])
def test_one_far_score_drags_neither_level_nor_noise(kind, score):
    history = quiet_night(0.001)
    before, after = believe(history), believe([*history, Observation(score, kind)])
    assert after.level == pytest.approx(before.level, abs=0.0002)
    assert after.noise == pytest.approx(before.noise, rel=0.2)


def test_a_stray_repeat_is_checked_and_two_that_agree_move_the_level():
    history = quiet_night(0.001) + repeats(1.05)
    assert wants_repeat(history)
    history += repeats(1.0505)
    assert believe(history).level == pytest.approx(1.05, abs=0.002)
    assert not wants_repeat(history)


def test_a_first_baseline_that_blew_up_is_outvoted():
    assert believe(repeats(3.0, 1.001, 1.0)).level == pytest.approx(1.0, abs=0.005)


def test_a_night_opens_with_three_baselines_and_repeats_after_a_dry_spell():
    assert [wants_repeat(repeats(1.0, 1.001, 0.999)[:runs]) for runs in range(4)] == [True, True, True, False]
    history = repeats(1.0, 1.001, 0.999) + [Observation(1.002, "discard")] * 40
    assert wants_repeat(history)
    assert not wants_repeat(history[:-1])


def test_added_lines_must_be_paid_for():
    history = repeats(1.0, 1.0, 1.0)
    assert decide(history, 0.999, 5, PRICE).status == "keep"
    assert decide(history, 0.997, 80, PRICE).status == "keep"
    assert decide(history, 0.999, 80, 0.0).status == "keep"
    refusal = decide(history, 0.999, 80, PRICE)
    assert refusal.status == "discard"
    assert all(number in refusal.explanation for number in ("0.999000", "1.000000", "0.001600", "80 lines"))


def test_a_tie_is_kept_only_if_it_deletes_code():
    history = quiet_night(0.001)
    tie = believe(history).level + 0.0003
    assert [decide(history, tie, lines, PRICE).status for lines in (-1, 0, 1)] == ["keep", "discard", "discard"]
    assert decide(history, tie + 0.004, -500, PRICE).status == "discard"


def test_a_chain_of_ties_stops_climbing():
    history, dice, truth = quiet_night(0.001), random.Random(1), 1.0
    for _ in range(2 * WINDOW):
        if propose(history, truth + 0.0004 + dice.gauss(0, 0.001), added_lines=-1) == "keep":
            truth += 0.0004
    assert 1.0 < truth < 1.008  # unchecked, it would pass 1.05


def test_the_gain_outlives_the_window():
    history = [*repeats(1.0, 1.0001, 0.9999), Observation(0.9, "keep"), *repeats(*[0.9001, 0.8999] * WINDOW)]
    belief = believe(history)
    assert belief.gain == pytest.approx(0.1, abs=0.0003)
    assert 0 < belief.gain_sd < 0.001


observations = st.builds(Observation, st.floats(0, 20), st.sampled_from(["repeat", "keep", "discard"]))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.floats(0, 20), st.lists(observations, max_size=20))
def test_any_history_gives_one_finite_belief_whatever_was_asked_before(baseline, rest):
    history = repeats(baseline) + rest
    stepwise = [believe(history[:runs]) for runs in range(1, len(history) + 1)][-1]
    believe(repeats(21.0))
    assert believe(history) == stepwise
    assert all(map(math.isfinite, (stepwise.level, stepwise.level_sd, stepwise.noise, stepwise.gain, stepwise.gain_sd)))
    assert decide(history, stepwise.level + 0.01, 0, PRICE).status == "discard"
    assert not wants_repeat(history + repeats(*range(MAX_REPEATS_IN_A_ROW)))


def test_bad_histories_and_scores_are_refused():
    for history in ([], [Observation(1.0, "keep")]):
        with pytest.raises(LabError, match="baseline"):
            believe(history)
    with pytest.raises(LabError, match="finite"):
        Observation(math.nan, "discard")
    with pytest.raises(LabError, match="finite"):
        decide(repeats(1.0), -math.inf, 0, PRICE)


def test_only_code_counts_as_lines():
    plain = b"def f(a, b):\n    c = a + b\n    return c\n"
    wordy = b'"""Doc\nstring."""\n\n# why\ndef f(\n  a,\n  b,\n):\n  """More."""\n  c = a + b  # sum\n\n  return c\n'
    squeezed = b"def f(a, b): c = a + b; return c\n"
    assert count_lines(plain) == count_lines(wordy) == count_lines(squeezed) == 3
    assert count_lines(b"def (:\n\xff\n") == 2


def test_simulated_nights_keep_less_luck_than_greedy():
    world = World([0.0] * 9 + [-0.01], noise=0.001, runs=50)
    ours, greedy = ([simulate(world, seed, greedy=rule) for seed in range(40)] for rule in (False, True))
    assert fmean(night.gain for night in ours) > 0.85 * fmean(night.gain for night in greedy)
    assert fmean(night.false_keeps for night in ours) < 0.5 * fmean(night.false_keeps for night in greedy)


def test_effects_are_measured_from_the_incumbent_of_the_time(tmp_path):
    rows = ["val_bpb\tstatus", "1.0\tkeep", "1.5\tdiscard", "0.0\tcrash", "0.75\tkeep", "1.0\tdiscard"]
    (tmp_path / "results.tsv").write_text("\n".join(rows))
    assert read_effects(tmp_path / "results.tsv") == [0.5, -0.25, 0.25]


@pytest.mark.parametrize("is_repeated_when_asked", [True, False])
@pytest.mark.parametrize("noise", [0, 0.002])
def test_a_string_of_bad_edits_that_score_alike_gets_no_bad_edit_kept(noise, is_repeated_when_asked):
    dice = random.Random(1)
    history = repeats(*(dice.gauss(1.5, noise) for _ in range(3)))
    for score in [1.5 + 0.3 * dice.random() for _ in range(10)] + [1.9 - 0.002 * (run % 4) for run in range(30)]:
        history.append(Observation(dice.gauss(score, noise), "discard"))
        while is_repeated_when_asked and wants_repeat(history):
            history += repeats(dice.gauss(1.5, noise))
        assert decide(history, 1.6, 0, PRICE).status == "discard"


@pytest.mark.parametrize(("repeat", "status", "level"), [(1.608, "keep", 1.6086), (1.599, "discard", 1.602)])
def test_a_streak_of_small_gains_is_not_taken_for_the_incumbents_level(repeat, status, level):
    history = repeats(1.6102, 1.6054, 1.6107)  # from a real night, with the next five
    for score in (1.6036, 1.5987, 1.6046, 1.6017, 1.6014):
        assert not wants_repeat(history)
        assert propose(history, score) == "discard"
    assert wants_repeat(history)
    history += repeats(repeat)
    assert believe(history).level == pytest.approx(level, abs=0.002)
    assert decide(history, 1.599, 0, PRICE).status == status


@pytest.mark.parametrize(("scores", "is_doubted"), [((1.4245, 1.4188), True), ((1.4645, 1.4588), False)])
def test_two_discards_far_below_the_incumbent_do_not_hide_the_next_gain(scores, is_doubted):
    """The first pair is from a real night, which went on to discard two more such gains."""
    history = [Observation(score, "repeat") for score in (1.4949, 1.4632, 1.4738)]
    history += [Observation(score, "discard") for score in scores]
    assert wants_repeat(history) == is_doubted
    if is_doubted:
        assert decide([*history, Observation(1.4812, "repeat")], 1.4142, 0, 0).status == "keep"
