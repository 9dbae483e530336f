import codecs
import math
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from bench import search as bench
from nightlab.agents.agent import Brief, Call, Finished, Trial
from nightlab.agents.history import MOST_CRASHES, MOST_MODELLED, Reader
from nightlab.agents.knobs import Stencil, read_knobs, write_knobs
from nightlab.agents.ranges import BLOCK, STEPS, read_ranges
from nightlab.agents.search import SearchAgent
from nightlab.errors import LabError

SCRIPT = """\
NAME = "é"; RATE = 0.5  # a comment
BATCH = 2**4
def g():
    decay = 7
class Knobs:
    depth: int = by_device(cpu=2, cuda=8)
    decay = 0.1
    fused = False
def f():
    local = 1
""".encode()
RATE, DEPTH, DECAY = "rate: {low: 1e-3, high: 1, log: true}", "depth: {low: 1, high: 8}", "decay: {low: 0, high: 1}"
NOISE = 0.001


class Night:
    """The loop, over a function of the knobs. A script is its own key."""

    def __init__(self, ranges, score, seed=0):
        self.agent, self.score, self.random = SearchAgent(seed), score, random.Random(seed)
        level = score(read_knobs(SCRIPT, "cpu"))
        self.trials = [Trial("baseline", "keep", "", level, SCRIPT.decode())]
        program = "\n".join(["```search", *ranges, "```"])
        self.brief = Brief(program, SCRIPT, level, NOISE, "cpu", "", self.trials, str.encode)

    def run(self, script, description=""):
        knobs, parent = read_knobs(script, "cpu"), self.brief.script.decode()
        result = change = self.score(knobs)
        if result is not None:
            result += knobs.get("offset", 0) + self.random.gauss(0, NOISE)
            change = result - self.brief.level
        self.trials.append(Trial(description, "crash" * (result is None), "", result, script.decode(), parent, change))
        if change is not None and change < -NOISE:
            self.brief = replace(self.brief, script=script, level=result)

    def edit(self, offset=None, **knobs):
        """As a coding agent. New code adds its offset to every score."""
        code = b"" if offset is None else b"offset = %r\n" % offset
        self.run(write_knobs(self.brief.script, "cpu", knobs) + code)

    def propose(self, **changes):
        return self.agent.propose(replace(self.brief, **changes), Call())

    def search(self, runs):
        for _ in range(runs):
            proposal = self.propose()
            self.run(proposal.script, proposal.description)
        return read_knobs(self.brief.script, "cpu")

    @property
    def tried(self):
        return [read_knobs(trial.script.encode(), "cpu") for trial in self.trials]


def bowl(knobs):
    return 1 + 0.01 * math.log(knobs["rate"] / 0.005) ** 2 + 0.004 * abs(knobs["depth"] - 4)


def test_knobs_are_read_for_the_device():
    expected = {"name": "é", "rate": 0.5, "batch": 16, "depth": 8, "decay": 0.1, "fused": False}
    assert read_knobs(SCRIPT, "cuda") == expected
    assert read_knobs(SCRIPT, "mps")["depth"] == 2


@given(st.floats(allow_nan=False, allow_infinity=False), st.integers(), st.sampled_from([b"", codecs.BOM_UTF8]))
def test_writing_knobs_changes_nothing_else(rate, depth, mark):
    edited = write_knobs(mark + SCRIPT, "cuda", {"rate": rate, "depth": depth})
    expected = SCRIPT.replace(b"cuda=8", f"cuda={depth}".encode()).replace(b"0.5 ", f"{rate!r} ".encode())
    assert edited == mark + expected
    assert read_knobs(edited, "cuda") == read_knobs(SCRIPT, "cuda") | {"rate": rate, "depth": depth}


VALUES = st.one_of(st.floats(allow_nan=False, allow_infinity=False), st.integers(), st.booleans(), st.text())


@given(st.dictionaries(st.sampled_from(list(read_knobs(SCRIPT, "cpu"))), VALUES))
def test_a_stencil_reads_what_parsing_does_and_tells_knobs_from_code(changes):
    stencil, edited = Stencil.cut(SCRIPT, "cpu", read_knobs(SCRIPT, "cpu")), write_knobs(SCRIPT, "cpu", changes)
    assert stencil.read(edited) == (read_knobs(edited, "cpu"), stencil.read(SCRIPT)[1])
    knobs, code = stencil.read(edited.replace(b"local = 1", b"local = 2"))
    assert (knobs, code == stencil.read(SCRIPT)[1]) == (read_knobs(edited, "cpu"), False)


@given(st.floats(1e-9, 1e3), st.floats(1.0001, 1e6), st.booleans())
def test_a_ladder_climbs_from_one_end_of_its_range_to_the_other(low, ratio, log):
    program = f"```search\nrate: {{low: {low}, high: {low * ratio}, log: {log}}}\n```"
    span = read_ranges(program, "cpu", {"rate": 1.0})["rate"]
    assert (span.ladder[0], span.ladder[-1], list(span.ladder)) == (low, low * ratio, sorted(span.ladder))
    assert all(abs(span.position(value) * STEPS - step) <= 0.501 for step, value in enumerate(span.ladder))


@pytest.mark.parametrize(
    ("current", "choices", "values"),
    [(0.5, "[1, 1e-3]", (0.001, 1.0)), (2, "[8, 2, 8]", (2, 8)), ("auto", "[auto, 4, 1e3]", ("auto", 4, "1e3"))],
)
def test_choices_keep_the_type_of_their_knob(current, choices, values):
    ranges = read_ranges(f"```search\nx: {{choices: {choices}}}\n```", "cpu", {"x": current})
    assert repr(ranges["x"].values) == repr(values)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_the_optimum_within_the_ranges_and_never_repeats(seed):
    night = Night([RATE, DEPTH, DECAY], bowl, seed)
    assert bowl(night.search(20)) < 1.002
    assert all(0.001 <= each["rate"] <= 1 and each["depth"] in range(1, 9) for each in night.tried)
    assert all(each["batch"] == 16 for each in night.tried)
    assert len({tuple(each.values()) for each in night.tried}) == 21
    change = r"(rate|depth|decay) \d\.?0*\d{0,3} -> \d\.?0*\d{0,3}"
    assert all(re.fullmatch(f"{change}(, {change})*", trial.description) for trial in night.trials[1:])


def test_choices_without_an_order_and_values_outside_their_range_are_tuned():
    def score(knobs):
        return bowl(knobs) - 0.02 * (knobs["name"] == "b") + 0.02 * (knobs["name"] == "c") - 0.01 * knobs["fused"]

    ranges = ["name: {choices: [a, b, c, d]}", "fused: {choices: [true, false]}", "rate: {low: 0.002, high: 0.02}"]
    best = Night(ranges, score).search(15)
    assert (best["name"], best["fused"], 0.003 < best["rate"] < 0.008) == ("b", True, True)


@given(st.sets(st.integers(1, 20), min_size=1, max_size=3), st.integers(1, 3), st.booleans())
def test_search_ends_when_every_setting_has_been_tried_and_no_sooner(batches, deepest, crashes):
    ranges = [f"BATCH: {{choices: {sorted(batches)}}}", f"depth: {{low: 1, high: {deepest}}}"]
    night = Night(ranges, lambda knobs: None if crashes and knobs["batch"] != 16 else 1.0)
    with pytest.raises(Finished):
        night.search(30)
    tried = [(each["batch"], each["depth"]) for each in night.tried]
    assert len(set(tried)) == len(tried)
    assert set(tried) >= {(batch, depth) for batch in batches for depth in range(1, deepest + 1)}


def test_search_stops_walking_into_a_crash_that_lies_downhill():
    def score(knobs):
        return None if knobs["depth"] > 5 else bowl(knobs) - 0.02 * knobs["depth"]

    nights = [Night([RATE, DEPTH, DECAY], score, seed) for seed in range(5)]
    assert [night.search(30)["depth"] for night in nights] == [5] * 5
    assert max(sum(trial.val_bpb is None for trial in night.trials) for night in nights) <= 6


def test_a_diverged_run_does_not_blind_it():
    night = Night([RATE, DEPTH, DECAY], lambda knobs: bowl(knobs) + 3 * (knobs["rate"] > 0.9))
    night.edit(rate=1.0, depth=4, decay=0.5)
    assert bowl(night.search(20)) < 1.003


def test_a_crash_in_new_code_is_not_blamed_on_the_knobs():
    night = Night([RATE], lambda knobs: None if "offset" in knobs else bowl(knobs))
    night.edit(offset=0, rate=0.01)
    night.trials.append(Trial("no edit", "crash", "", None, "", SCRIPT.decode()))
    night.trials.append(
        Trial("twice", "discard", "", None, write_knobs(SCRIPT, "cpu", {"rate": 0.01}).decode(), SCRIPT.decode())
    )
    history = Reader().read(night.brief, {"rate": 0.5})
    assert (history.crashes, history.tried) == ([], {(0.5,), (0.01,)})


def test_it_learns_from_an_agents_runs_under_other_code():
    night = Night([RATE], lambda knobs: 1 + 0.01 * math.log(knobs["rate"] / 0.15) ** 2)
    for rate in (1.0, 0.03, 0.002):
        night.edit(rate=rate)
    night.edit(offset=-0.3, rate=0.004)  # a great idea, with a poor rate that must not get the credit
    assert read_knobs(night.brief.script, "cpu")["rate"] == 0.004
    assert 0.1 < read_knobs(night.propose().script, "cpu")["rate"] < 0.25


def test_it_learns_from_runs_that_each_changed_both_code_and_knobs():
    night = Night([RATE], lambda knobs: 1 + 0.01 * math.log(knobs["rate"] / 0.4) ** 2)
    for index, rate in enumerate((0.1, 0.06, 0.04, 0.02, 0.08, 0.01, 0.05, 0.03)):
        night.edit(offset=index / 2000, rate=rate)
    assert read_knobs(night.propose().script, "cpu")["rate"] > 0.15
    assert read_knobs(night.propose(trials=[]).script, "cpu")["rate"] < 0.15


def test_what_is_under_way_is_not_proposed_again_but_what_was_dropped_is():
    night = Night(["batch: {choices: [8, 16, 32]}"], bowl)
    first = night.propose()
    second = night.propose(pending=[first.script.decode(), SCRIPT.decode() + "an_idea = 1"])
    assert {first.description, second.description} == {"batch 16 -> 8", "batch 16 -> 32"}
    with pytest.raises(Finished):
        night.propose(pending=[first.script.decode(), second.script.decode()])
    assert night.propose(pending=[second.script.decode()]) == first


def test_a_long_history_is_read_once_and_modelled_in_part():
    night, reads = Night([RATE, DECAY], lambda knobs: None if knobs["decay"] > 0.8 else bowl(knobs)), []
    for index in range(2000):
        night.edit(offset=None if index % 3 else 1, rate=night.random.random(), decay=night.random.random())
    for _ in range(2):
        night.propose(read_script=lambda key: reads.append(key) or key.encode())
    history = Reader().read(night.brief, {"rate": 0.5, "decay": 0.1})
    assert len(reads) == len(history.tried) == 2001
    assert MOST_MODELLED / 2 < len(history.runs) <= 2 * MOST_MODELLED + 1
    assert MOST_CRASHES / 2 < len(history.crashes) <= MOST_CRASHES


def test_guesses_point_downhill_and_change_no_proposal():
    ranges = [RATE, DEPTH, DECAY, "batch: {low: 8, high: 99}", "name: {choices: [a]}"]
    asked, unasked = Night(ranges, bowl), Night(ranges, bowl)
    for night in (asked, unasked):
        night.edit(rate=1.0)
        night.edit(rate=0.1)
    guesses = asked.agent.guesses(asked.brief)
    assert len(guesses) == 5
    assert all("(val_bpb -" in line for line in guesses)
    assert any(re.fullmatch(r"rate 0.1 -> 0.0\d+ \(val_bpb -0.\d{4} ± 0.\d{4}\)", line) for line in guesses[:2])
    assert asked.propose() == unasked.propose()


@pytest.mark.parametrize(
    "change", [{"program": ""}, {"program": "```search\n[\n```"}, {"script": b"("}, {"read_script": {}.__getitem__}]
)
def test_guesses_are_empty_where_there_can_be_none(change):
    night = Night([RATE], bowl)
    assert night.agent.guesses(replace(night.brief, **change)) == []


def test_one_agent_serves_two_threads():
    night = Night([RATE, DEPTH], bowl)
    night.search(10)
    other = replace(night.brief, program=f"```search\n{DECAY}\n```")
    expected = night.agent.guesses(other)
    with ThreadPoolExecutor(2) as pool:
        proposals = pool.submit(lambda: [night.propose().description for _ in range(30)])
        guesses = pool.submit(lambda: [night.agent.guesses(other) for _ in range(30)])
    assert guesses.result() == [expected] * 30 != [[]] * 30
    assert all(each.startswith(("rate", "depth")) for each in proposals.result())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_shipped_ranges_name_real_knobs_and_hold_their_values(device):
    program, knobs = (ROOT / "program.md").read_text(), read_knobs((ROOT / "train.py").read_bytes(), device)
    ranges = read_ranges(program, device, knobs)
    assert len(ranges) == sum(body.count("\n") for kind, body in BLOCK.findall(program) if kind in ("", device))
    for name, span in ranges.items():
        assert knobs[name] in span.values if hasattr(span, "values") else span.low <= knobs[name] <= span.high


@pytest.mark.parametrize(
    "line",
    [
        *("rate: 3", "[", "x: 1", "rate: {choices: []}", f"rate: {{choices: {list(range(51))}}}"),
        *("rate: {low: 2, high: 1}", "rate: {low: 0, high: 1, log: true}", "rate: {low: 0, high: .inf}"),
        *("rate: {low: .nan, high: 1}", "rate: {low: [], high: 1}", "name: {low: 0, high: 1}"),
    ],
)
def test_a_bad_search_block_is_explained(line):
    with pytest.raises(LabError, match=r"program\.md"):
        SearchAgent(0).check(f"```search\n{line}\n```", SCRIPT, "cpu", Call())


def test_a_slip_in_the_brief_is_reported_once_and_does_not_end_a_running_search(capsys):
    night = Night(["batch: {choices: [8"], bowl)
    night.agent.check("```search\nbatch: {choices: [8]}\n```", SCRIPT, "cpu", Call())
    assert night.propose().description == night.propose().description == "batch 16 -> 8"
    assert capsys.readouterr().err.count("earlier ranges") == 1


def test_check_says_how_to_use_the_coding_agents_that_are_installed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = f"```search\n{RATE}\n```", SCRIPT, "cpu", Call()
    assert SearchAgent(0).check(*arguments).endswith("No coding agent is installed.")
    for name in ("codex", "aider"):
        (tmp_path / name).touch(0o755)
    assert SearchAgent(0).check(*arguments).endswith("codex (--agent codex), aider (--agent 'cmd:aider ...').")


def test_search_imports_neither_torch_nor_optuna():
    code = "import sys, nightlab.agents.search; print({'torch', 'optuna'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_on_the_surrogate_20_runs_match_40_of_tpe():
    runs, noise = bench.read_runs()
    truth = bench.fit_surrogate(runs)
    starts = enumerate([*bench.MISTUNED.values()] * 4)
    _, ours, theirs = zip(*(bench.race(truth, bench.WIDE, start, noise, seed) for seed, start in starts), strict=True)
    assert sum(ours) <= sum(theirs)
