import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from datetime import datetime
from email.utils import formatdate
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_agents import (
    KEY,
    block,
    block_edits,
    claude_edits,
    in_turn,
    is_greeting,
    mock_chat,
    mock_claude,
    mock_codex,
    needs_claude,
    needs_codex,
)
from mock_servers import Hang, Refuse, Say, Use

from nightlab.agents.agent import Brief, Call, Finished, LastRun, Proposal, Repair, Trial, Unavailable
from nightlab.agents.checking import Busy
from nightlab.agents.choice import make_agent
from nightlab.agents.codex import reset_time
from nightlab.agents.edits import proposal_from_blocks
from nightlab.agents.endpoint import key_for
from nightlab.agents.prompt import write_prompt
from nightlab.agents.redaction import redact
from nightlab.agents.workshop import Workshop
from nightlab.errors import LabError
from nightlab.settings import load_settings

SCRIPT = b"lr = 1\nhead_lr = 1.5\n\ndef step():\n    x = lr\n    return x\n"
EDITED = SCRIPT.replace(b"lr = 1\n", b"lr = 2\n")
EDIT = [("lr = 1\nhead", "lr = 2\nhead", "double lr")]
BLOCK_EDIT = [("lr = 1", "lr = 2", "double lr")]
BRIEF = Brief("Lower the loss.", SCRIPT, 1.5, 0.002, "cpu", "cpu, 300 s", [], lambda key: b"")
PRICES = {"input_price": 2, "output_price": 10}


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/train.py").write_text("the user's uncommitted work")
    (tmp_path / "lab/prepare.py").write_text("contract")
    return tmp_path / "lab"


@pytest.fixture
def agent(lab):
    def make(name, launcher=(), **flags):
        workshop = Workshop(lab, lambda: list(lab.rglob("*")), lambda: launcher)
        return make_agent(load_settings(lab, agent=name, **flags), workshop)

    return make


def check(agent, call=None):
    return agent.check("", SCRIPT, "cpu", call or Call())


class Account:
    """The loop's side of a cap."""

    def __init__(self, cap=math.inf):
        self.cap, self.charges = cap, []

    @property
    def spent(self):
        return sum(self.charges)

    def call(self):
        return Call(self.cap - self.spent, self._charge)

    def _charge(self, dollars):
        self.charges.append(dollars)
        assert self.spent <= self.cap + 1e-9


def dropped_once(condition, agent, call):
    """Returns the seconds that the agent took to notice."""
    at = []

    def drop():
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
        at.append(time.monotonic())
        call.dropped.set()

    threading.Thread(target=drop, daemon=True).start()
    with pytest.raises(Unavailable, match="dropped"):
        agent.propose(BRIEF, call)
    return time.monotonic() - at[0]


# The prompt


def trial(number, status="discard", change=0.01, **more):
    return Trial(f"idea {number}.", status, "verdict", None if status == "crash" else 1.5, "", change=change, **more)


def section(prompt, title):
    return prompt.partition(f"\n# {title}")[2].partition("\n# ")[0]


def test_the_prompt_shows_the_whole_brief():
    trials = [trial(1, "keep", -0.01, proposer="search"), trial(2, change=0.001), trial(3, memo="try Muon next")]
    prompt = write_prompt(
        replace(
            BRIEF,
            trials=[*trials, trial(4, "crash", None)],
            notes={"paper.md": "gating helps"},
            hints=["go wider\udcff"],
            guesses=["lr 0.03"],
            under_way=["idea 5."],
            last_run=LastRun("idea 3.", [(second, 9 - second / 100) for second in range(301)], 12345.6, 1.25),
        )
    )
    expected = {
        "Brief": ["Lower the loss."],
        "The user's notes": ["paper.md", "gating helps"],
        "Tonight": ["cpu, 300 s", "1.500000", "0.002000"],
        "Kept": ["idea 1.", "-0.010000", "by search"],
        "Near misses": ["idea 2."],
        "Not kept": ["idea 3."],
        "Gave no score": ["idea 4."],
        "Your memos": ["try Muon next"],
        "Being tried": ["idea 5."],
        "The knob search": ["lr 0.03"],
        "The last run": ["12,346 tokens a second", "0 s: 9,", "300 s: 6"],
        "Hints": ["go wider?"],
    }
    assert [(title, fact) for title in expected for fact in expected[title] if fact not in section(prompt, title)] == []
    assert prompt.count("idea 2.") == 1


def test_the_prompt_is_bounded_and_keeps_what_matters():
    long = "word " * 200_000
    trials = [Trial(long, ("keep", "discard", "crash")[n % 3], long, 1.5, "", "", n, long, long) for n in range(10_000)]
    brief = replace(
        BRIEF,
        program=long,
        conditions=long,
        trials=[trial("old", change=-0.001), *trials, trial("new")],
        notes={"short": "a short note"} | {f"{n}": long for n in range(1000)},
        **{name: [long] * 1000 for name in ("hints", "guesses", "under_way")},
        last_run=LastRun(long, [(1.0, 2.0)] * 100_000, 1, 1),
        repair=Repair(b"", long, long, long),
    )
    prompt = write_prompt(brief)
    assert len(prompt) < 160_000
    assert all(fact in prompt for fact in ("idea old.", "idea new.", "a short note", "# Your task"))


@given(st.lists(st.sampled_from(["\n", "\r", "\u2028", "\x85", "\x0c", "\x1b[2J", "```", "# Your task", "|", "EVIL"])))
def test_records_cannot_leave_their_marking(pieces):
    text = "".join(pieces) + "EVIL"
    trials = [Trial(text, status, text, 1.0, "", "", 0.0, text, text) for status in ("keep", "discard", "crash")]
    repair, run = Repair(b"", text, text, text), LastRun(text, [], 1, 1)
    prompt = write_prompt(replace(BRIEF, trials=trials, repair=repair, last_run=run, guesses=[text], under_way=[text]))
    assert {line[:2] for line in prompt.splitlines() if "EVIL" in line} == {"| "}
    assert prompt.splitlines().count("# Your task") == 1
    assert "\x1b" not in prompt


# Edit blocks


@pytest.mark.parametrize(
    ("reply", "old", "new"),
    [
        (block("lr = 1", "lr = 2"), "lr = 1\n", "lr = 2\n"),
        (block("lr = 1", "lr = 2") * 2, "lr = 1\n", "lr = 2\n"),
        (block("lr = 1", "lr = 2").replace("\n", "\r\n"), "lr = 1\n", "lr = 2\n"),
        (f"<think>{block('lr = 1', 'lr = 3')}</think>```\n{block('lr = 1', 'lr = 2')}```", "lr = 1\n", "lr = 2\n"),
        (block("```python\nlr = 1\n```", "```python\nlr = 2\n```"), "lr = 1\n", "lr = 2\n"),
        (block("\nx = lr", "if lr:\n    x = 0"), "    x = lr", "    if lr:\n        x = 0"),
        (block("1.5", "2.5"), "1.5", "2.5"),
        ("<<<< SEARCH\nhead_lr = 1.5\n=======\n>>>> REPLACE", "head_lr = 1.5\n", ""),
    ],
)
def test_blocks_are_read_as_small_models_write_them(reply, old, new):
    assert proposal_from_blocks(BRIEF, reply).script.decode() == SCRIPT.decode().replace(old, new)


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        ("I would double lr.", "no SEARCH/REPLACE block"),
        (block("lr = 1", "lr = 2") + "<<<<<<< SEARCH\nx", "not closed"),
        (block("lr = 1", "lr = 2") + block("lr = 1.", "lr = 2"), "not in train.py"),
        (block("lr = 1", "    x = lr") + block("    x = lr", "y"), "match 2 places"),
        (block("", "lr = 2"), "empty"),
        (block("lr = 1", "#" * 2**20), "1 MB"),
        (block("lr = 1", "lr = 1") * 101, "more than 100"),
    ],
    ids=range(7),
)
def test_a_bad_block_changes_nothing(reply, why):
    proposal = proposal_from_blocks(BRIEF, reply)
    assert proposal.script == SCRIPT
    assert why in proposal.description


@given(
    st.lists(st.text("ab =#é\t", max_size=6), min_size=1, max_size=8),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(0, 7),
)
def test_a_block_changes_only_its_own_line(tails, newline, at):
    lines = [f"v{number}{tail}" for number, tail in enumerate(tails)]
    old = lines[at % len(lines)]
    script = b"# \xff" + newline.join(["", *lines, ""]).encode()
    proposal = proposal_from_blocks(replace(BRIEF, script=script), block(old, "new"))
    assert proposal == Proposal(script.replace(old.encode(), b"new"), f"{old.strip()} -> new")


# cmd


def test_an_unknown_agent_is_refused(agent):
    with pytest.raises(LabError, match="there is no agent 'gemini'"):
        agent("gemini")


def test_cmd_works_in_a_copy_behind_the_launcher(agent, lab, tmp_path):
    (lab / "link").symlink_to(lab / "prepare.py")
    (lab / "large").write_bytes(bytes(2**20 + 1))
    command = (
        f"cat > {tmp_path}/prompt; echo $TMPDIR > {tmp_path}/temp; test -d $TMPDIR && echo y = 2 >> train.py; "
        "echo spoilt > prepare.py; echo chatter; echo $VIA $(ls); echo '**Memo:** wider next'; echo noise >&2"
    )
    proposal = agent(f"cmd:{command}", launcher=["env", "VIA=launcher"]).propose(BRIEF, Call())
    assert proposal == Proposal(SCRIPT + b"y = 2\n", "launcher prepare.py train.py", "wider next")
    assert (tmp_path / "prompt").read_text() == write_prompt(BRIEF)
    assert (lab / "prepare.py").read_text() == "contract"
    assert not Path((tmp_path / "temp").read_text().strip()).parent.exists()


def test_a_repair_starts_from_the_failed_edit(agent):
    brief = replace(BRIEF, repair=Repair(b"broken\n", "an idea", "it crashed", "Traceback\nNameError: broken"))
    proposal = agent("cmd:grep -e NameError -e 'it crashed' >> train.py").propose(brief, Call())
    assert proposal.script == b"broken\n| Reason: it crashed\n| NameError: broken\n"


@pytest.mark.parametrize(
    "command",
    [
        "echo nothing to do",
        "rm train.py",
        "ln -sf prepare.py train.py",
        "rm train.py; mkfifo train.py",
        "rm train.py; mkdir train.py",
        "head -c 1048577 /dev/zero > train.py",
        "echo x >> train.py; cd ..; mv lab other; ln -s other lab",
    ],
)
def test_only_a_changed_plain_file_is_taken(agent, command):
    proposal = agent(f"cmd:{command}").propose(BRIEF, Call())
    assert proposal.script == SCRIPT
    assert proposal.description.startswith("(no edit")


def test_a_failing_or_hanging_command_is_unavailable(agent):
    with pytest.raises(Unavailable, match=r"status 3\. no quota"):
        agent("cmd:echo x >> train.py; echo no quota >&2; exit 3").propose(BRIEF, Call())
    with pytest.raises(Unavailable, match="agent_limit"):
        agent("cmd:sleep 60", agent_limit=0.2).propose(BRIEF, Call())


def test_a_dropped_command_ends_with_its_children(agent, tmp_path):
    pid = tmp_path / "pid"
    assert dropped_once(pid.exists, agent(f"cmd:sleep 60 & echo $! > p; mv p {pid}; wait"), Call()) < 10
    assert not psutil.pid_exists(int(pid.read_text()))


def test_a_killed_nights_scratch_folder_is_removed(agent):
    with subprocess.Popen(["true"]) as gone:
        pass
    abandoned, in_use = (Path(tempfile.mkdtemp(prefix=f"nightlab-agent-{pid}-")) for pid in (gone.pid, os.getpid()))
    agent("cmd:true").propose(BRIEF, Call())
    assert (abandoned.exists(), in_use.exists()) == (False, True)
    in_use.rmdir()


@pytest.mark.parametrize(
    ("command", "flags", "why"),
    [
        (" ", {}, "needs a command"),
        ("A=1 no-such-program -x", {}, "no-such-program is not on the PATH"),
        ("./prepare.py", {}, "nor an executable file"),
        ("echo 'open", {}, "not valid shell"),
        ("true", {"max_cost": 5, **PRICES}, "max_cost can't be enforced"),
    ],
)
def test_cmd_is_refused_before_the_first_run(agent, command, flags, why):
    with pytest.raises(LabError, match=why):
        check(agent(f"cmd:{command}", **flags))


@pytest.mark.parametrize("start", ["", "./tool;", "f() { :; }; f;", "if true; then :; fi;", "A=$(echo a b) ", "2>&1 "])
def test_the_check_passes_a_command_without_running_it(agent, lab, start):
    (lab / "tool").touch(0o755)
    assert "scratch copy" in check(agent(f"cmd:{start}touch {lab}/ran"))
    assert not (lab / "ran").exists()


# Keys


def test_keys_leave_an_agent_by_no_route(agent, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    split = r"printf 'hunter2\033[0mhunter2\n'"
    proposal = agent(f"cmd:echo y >> train.py; echo Memo: $MY_TOKEN; printf %0290d 0; {split}").propose(BRIEF, Call())
    assert (proposal.description, proposal.memo) == ("0" * 290 + "[redacted]", "[redacted]")
    with pytest.raises(Unavailable, match=r"bad \[redacted\]"):
        agent("cmd:echo bad $MY_TOKEN; false").propose(BRIEF, Call())
    with pytest.raises(LabError, match=r"run: \[redacted\] is"):
        check(agent("cmd:hunter2hunter2"))
    leaking = agent("cmd:echo \\# $MY_TOKEN >> train.py")
    assert leaking.propose(BRIEF, Call()) == Proposal(SCRIPT, "(no edit: the edit held a key, so it was not taken)")
    assert "hunter2" not in write_prompt(replace(BRIEF, repair=Repair(b"", "", "hunter2hunter2", "hunter2hunter2")))


@pytest.mark.parametrize(
    "key", ["sk-ant-" + "a1" * 20, "hf_" + "b" * 34, "AIza" + "c" * 35, ".".join(["eyJ" + "d" * 12] * 3)]
)
def test_keys_are_known_by_their_shape(key):
    assert redact(f"key='{key}', ok") == "key='[redacted]', ok"


def test_ordinary_text_is_not_redacted(monkeypatch):
    for name, value in {"STEP_TOKENS": "10485760", "OPENAI_API_KEY": "none", "GIT_AUTHOR_NAME": "Somebody"}.items():
        monkeypatch.setenv(name, value)
    text = (Path(__file__).parent.parent / "train.py").read_text() + "10485760 none Somebody mask-of-the-sliding-window"
    assert redact(text) == text


def test_the_key_travels_only_over_https_or_loopback(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    safe = ["https://models.example/v1", "http://localhost:1/v1", "http://127.0.0.1/v1", "http://[::1]:1/v1"]
    unsafe = ["http://models.example/v1", "http://127.0.0.1.example/v1", "http://localhost@models.example/v1"]
    assert [url for url in safe + unsafe if key_for(url)] == safe


# chat


def test_chat_makes_an_edit(agent, tmp_path):
    account = Account()
    with mock_chat(tmp_path, block_edits(BLOCK_EDIT)) as server:
        chat = agent("chat", effort="low", agent_args='{"temperature": 0.5, "max_tokens": 999}', **PRICES)
        check(chat, account.call())
        assert chat.propose(BRIEF, account.call()) == Proposal(EDITED, "double lr")
    request = server.requests[1]
    assert (request["reasoning_effort"], request["temperature"], request["max_tokens"]) == ("low", 0.5, 999)
    assert SCRIPT.decode() in request["messages"][0]["content"]
    assert server.keys == [f"Bearer {KEY}"] * 2
    assert account.charges == pytest.approx([0.00006, 0.041])


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (Say(block("lr = 1", "lr = 2"), finish="length"), "cut off"),
        (Say(None, finish="content_filter"), "empty; finish_reason content_filter"),
        (Say("What file?", (40, 3)), "read only 40 tokens"),
    ],
)
def test_an_unusable_reply_is_no_edit(agent, tmp_path, answer, why):
    with mock_chat(tmp_path, in_turn(answer)):
        proposal = agent("chat").propose(BRIEF, Call())
    assert proposal.script == SCRIPT
    assert why in proposal.description


@pytest.mark.parametrize(
    ("answer", "wait"),
    [
        (Refuse(429, "slow down", "rate_limit_exceeded"), None),
        (Refuse(429, "slow down", headers={"Retry-After": "700"}), 700),
        (Refuse(429, "slow down", headers={"Retry-After": "nan"}), None),
        (Refuse(429, "slow down", headers={"retry-after-ms": "90000"}), 90),
        (Refuse(503, "loading", headers={"Retry-After": formatdate(0, usegmt=True)}), 0),
        (Refuse(429, "no credit", "insufficient_quota"), 3600),
    ],
)
def test_chat_says_when_to_come_back(agent, tmp_path, answer, wait):
    account = Account(5)
    with mock_chat(tmp_path, in_turn(answer)), pytest.raises(Unavailable, match=answer.message) as caught:
        agent("chat", **PRICES).propose(BRIEF, account.call())
    assert caught.value.retry_at == (None if wait is None else pytest.approx(time.time() + wait, abs=20))
    assert account.spent == 0


@pytest.mark.parametrize(
    ("answer", "flags", "why"),
    [
        (Refuse(401, f"Incorrect key {KEY}"), {}, r"401: Incorrect key \[redacted\]"),
        (Refuse(404, "no such model"), {}, "no such model"),
        (Refuse(429, "no credit", "insufficient_quota"), {}, "no credit"),
        ("<html>Welcome</html>", {}, "Check chat_url"),
        (Say("OK"), {"model": ""}, "needs a model"),
        (Say("OK"), {"chat_url": "localhost:8080"}, "Write it like"),
        (Say("OK"), {"max_cost": 1, "input_price": 1}, "needs input_price and output_price"),
        (Say("OK"), {"agent_args": "--fast"}, "JSON object"),
        (Say("OK"), {"agent_args": '{"n": 4}'}, "can't set n"),
    ],
)
def test_chat_is_refused_before_the_first_run(agent, tmp_path, answer, flags, why):
    with mock_chat(tmp_path, lambda request: answer), pytest.raises(LabError, match=why):
        check(agent("chat", **flags))


def test_a_busy_server_passes_the_check_and_a_stopped_one_costs_nothing(agent, tmp_path):
    account = Account(5)
    with mock_chat(tmp_path, lambda request: Refuse(429, "slow down")) as server:
        chat = agent("chat", **PRICES)
        assert "busy" in check(chat)
        with pytest.raises(Busy):  # which the night has more patience with
            chat.propose(BRIEF, Call())
        server.shutdown()
        server.server_close()
        with pytest.raises(LabError, match="can't be reached"):
            check(chat, account.call())
    assert account.spent == 0


def test_chat_learns_the_servers_limits(agent, tmp_path):
    def answer(request):
        if "max_tokens" in request:
            return Refuse(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        if request["max_completion_tokens"] > 8192:
            return Refuse(400, "max_tokens is too large")
        if len(request["messages"][0]["content"]) > context:
            return Refuse(400, "it does not fit", "exceed_context_size_error")
        return Say(block("lr = 1", "lr = 2"), (9000, 10))

    brief, context = replace(BRIEF, notes={"long": "note " * 9000}), 9000
    with mock_chat(tmp_path, answer) as server:
        chat = agent("chat")
        assert [chat.propose(brief, Call()).script for _ in range(2)] == [EDITED] * 2
        assert len(server.requests) == 3 + 2
        context = 100
        with pytest.raises(Unavailable, match="longer context"):
            chat.propose(brief, Call())


@pytest.mark.parametrize("has_schemas", [True, False])
def test_a_model_is_held_to_a_schema_after_an_unusable_reply(agent, tmp_path, has_schemas):
    edit = {"edits": [{"line": "lr = 1", "new": "lr = 2"}], "change": "double lr", "memo": "then\nhead_lr"}
    in_prose = in_turn(Say("Let us double lr."), Say(block("lr = 1", "lr = 2") + "Memo: then head_lr\ndouble lr"))

    def answer(request):
        if "response_format" not in request:
            return in_prose(request)
        return Say(json.dumps(edit)) if has_schemas else Refuse(400, "unknown field")

    with mock_chat(tmp_path, answer) as server:
        chat = agent("chat")
        proposals = [chat.propose(BRIEF, Call()) for _ in range(3)]
    assert proposals[1:] == [Proposal(EDITED, "double lr", "then head_lr")] * 2
    [held] = [request["response_format"] for request in server.requests if "response_format" in request]
    assert '"enum": ["lr = 1", "head_lr = 1.5", "def step():", "x = lr", "return x"]' in json.dumps(held)


@pytest.mark.parametrize("reports_usage", [True, False])
def test_chat_stays_under_the_cap_with_the_dearest_server(agent, tmp_path, reports_usage):
    account, billed = Account(0.4), []

    def answer(request):
        read, written = len(request["messages"][0]["content"].encode()), request["max_tokens"]
        billed.append((2 * read + 10 * written) / 1e6)
        covered.append(account.spent >= sum(billed))
        return Say("", (read, written) if reports_usage else None)

    covered = []
    with mock_chat(tmp_path, answer):
        chat = agent("chat", max_cost=account.cap, **PRICES)
        with pytest.raises(Finished, match="max_cost"):
            for _ in range(10):
                chat.propose(BRIEF, account.call())
    assert covered == [True] * 3
    assert 0.39 < sum(billed) <= account.spent + 1e-9


def test_a_dropped_chat_call_stays_charged(agent, tmp_path):
    account = Account(5)
    with mock_chat(tmp_path, in_turn(Hang())) as server:
        assert dropped_once(lambda: server.requests, agent("chat", **PRICES), account.call()) < 10
        with pytest.raises(Unavailable, match="agent_limit"):
            agent("chat", agent_limit=0.2).propose(BRIEF, Call())
    assert account.spent > 16_384 * 10 / 1e6


# claude and codex


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_a_missing_program_is_named(agent, monkeypatch, tmp_path, name):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LabError, match=f"`{name}` is not on the PATH"):
        check(agent(name))


@needs_claude
@pytest.mark.parametrize("login", ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"])
def test_claude_makes_an_edit(agent, tmp_path, monkeypatch, login):
    account = Account()
    with mock_claude(tmp_path, claude_edits(EDIT), login) as server:
        monkeypatch.setenv("CLAUDECODE", "1")  # as when Claude Code itself starts the night
        claude = agent("claude", model="sonnet", effort="low")
        check(claude, account.call())
        assert claude.propose(BRIEF, account.call()) == Proposal(EDITED, "double lr")
    greeting, request = server.requests[:2]
    assert len(json.dumps(greeting)) < 3000
    assert {tool["name"] for tool in request["tools"]} - {"DeferredToolPlaceholder"} == {"Read", "Edit", "Write"}
    assert "sonnet" in request["model"] and request["output_config"]["effort"] == "low"
    assert all(key.endswith(KEY) for key in server.keys)
    assert 0 < account.charges[0] < account.charges[1]


@needs_claude
def test_claude_is_denied_everything_outside_its_folder(agent, lab, tmp_path):
    outside = tmp_path / "held-out.txt"
    outside.write_text("CANARY")
    answers = in_turn(
        Use("Read", {"file_path": str(outside)}),
        Use("Write", {"file_path": str(lab / "new"), "content": "x"}),
        Use("Bash", {"command": f"touch {lab}/new"}),
        Say("I gave up."),
    )
    with mock_claude(tmp_path, answers) as server:
        proposal = agent("claude").propose(replace(BRIEF, under_way=[f"see @{outside}"]), Call())
    assert proposal == Proposal(SCRIPT, "(no edit) I gave up.")
    assert "CANARY" not in json.dumps(server.requests)
    assert not (lab / "new").exists()


@needs_claude
@pytest.mark.parametrize(
    ("answer", "flags", "why"),
    [
        (Refuse(401, "invalid x-api-key", "authentication_error"), {}, "API key"),
        (Refuse(404, "model: nope", "not_found_error"), {"model": "nope"}, "model"),
        (Say("OK"), {"effort": "some"}, "--effort"),
        (Say("OK"), {"agent_args": "--nonsense"}, "--nonsense"),
        (Say("OK", (0, 0)), {"max_cost": 50}, "reports no cost"),
        (Say("OK"), {"max_cost": 0.1}, "a call may cost"),
    ],
)
def test_claude_is_refused_before_the_first_run(agent, tmp_path, answer, flags, why):
    with mock_claude(tmp_path, lambda request: answer), pytest.raises(LabError, match=why):
        check(agent("claude", **flags), Call(flags.get("max_cost", math.inf)))


@needs_claude
def test_claude_waits_for_its_quota(agent, tmp_path):
    reset, account, edits = int(time.time()) + 4000, Account(50), claude_edits(EDIT)
    quota = {"anthropic-ratelimit-unified-status": "rejected", "anthropic-ratelimit-unified-reset": reset}
    refusal = Refuse(429, "limit", "rate_limit_error", quota)
    with mock_claude(tmp_path, lambda request: refusal or edits(request), "CLAUDE_CODE_OAUTH_TOKEN"):
        claude = agent("claude", max_cost=50)
        assert "busy" in check(claude, account.call())
        with pytest.raises(Unavailable) as caught:
            claude.propose(BRIEF, account.call())
        assert (caught.value.retry_at, account.spent) == (reset, 0)
        refusal = None
        assert claude.propose(BRIEF, account.call()).script == EDITED


@needs_claude
def test_claude_stays_under_the_cap_with_a_model_that_never_stops(agent, tmp_path):
    account, units = Account(8), []

    def answer(request):
        tokens = (20, 2) if is_greeting(request) else (140_000, request["max_tokens"] - 5000)
        units.append(tokens[0] + 5 * tokens[1])
        return Say("OK", tokens) if is_greeting(request) else Use("Read", {"file_path": "train.py"}, tokens)

    with mock_claude(tmp_path, answer):
        claude = agent("claude", model="sonnet", max_cost=account.cap)
        check(claude, account.call())
        price = account.spent / units[0]
        with pytest.raises(Finished):
            for _ in range(20):
                assert "stopped before it had finished" in claude.propose(BRIEF, account.call()).description
    assert account.cap / 2 < account.spent == pytest.approx(price * sum(units))


@needs_claude
def test_a_dropped_claude_call_stays_charged(agent, tmp_path):
    account = Account(50)
    with mock_claude(tmp_path, in_turn(Hang())) as server:
        assert dropped_once(lambda: len(server.requests) > 1, agent("claude", max_cost=50), account.call()) < 10
    assert 0.5 < account.spent < 25


def without_user_namespaces():
    """A launcher that stands in for a default container. The limit holds only inside the new namespace."""
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-sys_admin "$@"'
    launcher = ["unshare", "--map-root-user", "sh", "-c", script, "sh"]
    is_possible = shutil.which("unshare") and subprocess.run([*launcher, "true"], capture_output=True).returncode == 0
    return launcher if is_possible else []


@needs_codex
def test_codex_makes_an_edit_where_its_sandbox_cannot_start(agent, tmp_path):
    account = Account()
    with mock_codex(tmp_path, block_edits(BLOCK_EDIT)) as server:
        codex = agent("codex", without_user_namespaces(), model="some-model", effort="high", **PRICES)
        check(codex, account.call())
        assert codex.propose(BRIEF, account.call()) == Proposal(EDITED, "double lr")
    request = server.requests[1]
    assert (request["model"], request["reasoning"]["effort"]) == ("some-model", "high")
    assert json.dumps(SCRIPT.decode())[1:-1] in json.dumps(request)
    assert account.charges == pytest.approx([0.00006, 0.041])


@needs_codex
def test_codex_can_patch_only_its_folder_and_run_nothing(agent, lab, tmp_path):
    def patch(body):
        return Use("apply_patch", f"*** Begin Patch\n{body}\n*** End Patch\n")

    answers = in_turn(
        Use("exec_command", {"cmd": "echo y >> train.py"}),
        patch(f"*** Add File: {lab}/new\n+x"),
        patch("*** Update File: train.py\n@@\n-lr = 1\n+lr = 2"),
        Say("Change: double lr"),
    )
    with mock_codex(tmp_path, answers) as server:
        proposal = agent("codex").propose(BRIEF, Call())
    has_sandbox = "Success" in server.requests[-1]["input"][-1]["output"]
    assert proposal.script == (EDITED if has_sandbox else SCRIPT)
    assert not (lab / "new").exists()


@needs_codex
@pytest.mark.parametrize(
    ("answer", "flags", "why"),
    [
        (Refuse(401, f"Incorrect key {KEY}", "invalid_api_key"), {}, r"Incorrect key \[redacted\]"),
        (Refuse(404, "no such model", "model_not_found"), {"model": "nope"}, "no such model"),
        (Refuse(429, "no credit", "insufficient_quota"), {}, "Quota exceeded"),
        (Say("OK"), {"agent_args": "--nonsense"}, "--nonsense"),
        (Say("OK"), {"max_cost": 50, **PRICES}, "max_cost can't be enforced"),
    ],
)
def test_codex_is_refused_before_the_first_run(agent, tmp_path, answer, flags, why):
    with mock_codex(tmp_path, lambda request: answer), pytest.raises(LabError, match=why):
        check(agent("codex", **flags))


@needs_codex
def test_codex_waits_for_its_quota(agent, tmp_path):
    reset = int(time.time()) + 400_000
    with mock_codex(tmp_path, lambda request: Refuse(429, "", "usage_limit_reached", details={"resets_at": reset})):
        assert "busy" in check(agent("codex"))
        with pytest.raises(Unavailable, match="usage limit") as caught:
            agent("codex").propose(BRIEF, Call())
    assert 0 < caught.value.retry_at - reset <= 60


def test_a_reset_time_with_no_date_is_today():
    now = datetime(2030, 5, 6, 0, 5)
    assert reset_time("Try again at 12:40 AM.", now) == datetime(2030, 5, 6, 0, 41).timestamp()
    assert reset_time("Try again later.", now) is None


def test_agents_start_without_heavy_imports():
    code = "import sys, nightlab.agents.choice; sys.exit(len({'torch', 'optuna', 'openai'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
