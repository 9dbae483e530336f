import math

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from nightlab.agents.agent import Brief, Call, Finished, Trial
from nightlab.agents.knobs import read_knobs, write_knobs
from nightlab.agents.ranges import BLOCK, read_ranges
from nightlab.agents.search import SearchAgent
from nightlab.errors import LabError
from nightlab.night.verdict import Measure, count_lines, decide

SCRIPT = """\
NAME = "é"; RATE = 0.5  # a comment
BATCH = 2**4
class Knobs:
    depth: int = by_device(cpu=2, cuda=8)
def f():
    local = 1
""".encode()


def night_of_search(ranges, score, experiments, seed=0):
    agent, best, trials = SearchAgent(seed), SCRIPT, []
    for _ in range(experiments):
        brief = Brief(f"```search\n{ranges}\n```", best, 0, 0.001, "cpu", "", trials, str.encode)
        try:
            proposal = agent.propose(brief, Call())
        except Finished:
            break
        result = score(read_knobs(proposal.script, "cpu"))
        trials.append(Trial(proposal.description, "", "", result, proposal.script.decode()))
        if result is not None and result < score(read_knobs(best, "cpu")):
            best = proposal.script
    return read_knobs(best, "cpu"), [read_knobs(trial.script.encode(), "cpu") for trial in trials]


def test_knobs_are_read_for_the_device():
    assert read_knobs(SCRIPT, "cuda") == {"name": "é", "rate": 0.5, "batch": 16, "depth": 8}
    assert read_knobs(SCRIPT, "mps")["depth"] == 2


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers())
def test_writing_knobs_changes_nothing_else(rate, depth):
    edited = write_knobs(SCRIPT, "cuda", {"rate": rate, "depth": depth})
    assert edited == SCRIPT.replace(b"cuda=8", f"cuda={depth}".encode()).replace(b"0.5 ", f"{rate!r} ".encode())
    assert read_knobs(edited, "cuda") == {"name": "é", "rate": rate, "batch": 16, "depth": depth}


def test_search_finds_the_optimum_within_the_ranges_and_never_repeats():
    def score(knobs):
        return None if knobs["depth"] == 5 else abs(math.log(knobs["rate"] / 0.02)) + abs(knobs["depth"] - 4)

    best, tried = night_of_search("rate: {low: 1e-3, high: 1, log: true}\ndepth: {low: 1, high: 5}", score, 40)
    assert best["depth"] == 4
    assert 0.01 < best["rate"] < 0.04
    assert all(0.001 <= knobs["rate"] <= 1 and 1 <= knobs["depth"] <= 5 and knobs["batch"] == 16 for knobs in tried)
    assert len({tuple(knobs.values()) for knobs in tried}) == 40


def test_search_ends_when_every_choice_has_been_tried():
    _, tried = night_of_search("BATCH: {choices: [8, 16, 32]}", lambda knobs: 1.0, 9)
    assert sorted(knobs["batch"] for knobs in tried) == [8, 32]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_shipped_ranges_name_real_knobs_and_hold_their_values(device):
    program, knobs = (ROOT / "program.md").read_text(), read_knobs((ROOT / "train.py").read_bytes(), device)
    ranges = read_ranges(program, device, knobs)
    assert len(ranges) == sum(body.count("\n") for kind, body in BLOCK.findall(program) if kind in ("", device))
    for name, span in ranges.items():
        assert knobs[name] in span.choices if hasattr(span, "choices") else span.low <= knobs[name] <= span.high


@pytest.mark.parametrize(
    "line", ["rate: 3", "rate: {low: 2, high: 1}", "rate: {low: 0, high: 1, log: true}", "[", "x: 1"]
)
def test_a_bad_search_block_is_explained(line):
    with pytest.raises(LabError, match=r"program\.md"):
        SearchAgent(0).check(f"```search\n{line}\n```", SCRIPT, "cpu", Call())


@pytest.mark.parametrize(
    ("val_bpb", "lines", "status"),
    [(0.999, 150, "keep"), (1.0, 100, "discard"), (1.0004, 99, "keep"), (1.001, 10, "discard")],
)
def test_a_change_is_kept_if_it_is_lower_or_ties_with_less_code(val_bpb, lines, status):
    assert decide(Measure(1.0, 100), Measure(val_bpb, lines)).status == status


def test_a_slip_in_the_brief_does_not_end_a_running_search():
    agent = SearchAgent(0)
    agent.check("```search\nbatch: {choices: [8]}\n```", SCRIPT, "cpu", Call())
    brief = Brief("```search\nbatch: {choices: [8\n```", SCRIPT, 0, 0.001, "cpu", "", [], str.encode)
    assert agent.propose(brief, Call()).description == "batch 16 -> 8"


def test_comments_and_blank_lines_are_not_code():
    assert count_lines(b"# why\n\nx = 1\n  # more\ny = 2  # note\n") == 2
