"""The loop: propose, commit, train, keep or revert, until stopped."""

import ast
import time
from pathlib import Path

from nightlab.agents.agent import Agent, Proposal
from nightlab.agents.command import CommandAgent
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.night import Night
from nightlab.night.repository import Repository
from nightlab.night.verdict import Verdict
from nightlab.settings import Settings
from nightlab.text import note

LONGEST_PAUSE = 300  # seconds


def run_night(night: Night, agent: Agent, experiments: int | None, deadline: float) -> None:
    """`deadline` is on the monotonic clock. No experiment begins whose budget would pass it."""
    note(f"agent: {agent.name}. {agent.check(night.program, night.script, night.arena.device.kind)}")
    night.begin()
    refusals_in_a_row = 0
    while experiments is None or sum(run.proposer == agent.name for run in night.runs) < experiments:
        pause = min(2 ** min(refusals_in_a_row, 20) // 8, LONGEST_PAUSE)  # so a broken agent does not spin
        if time.monotonic() + pause + night.arena.settings.budget > deadline:
            return
        time.sleep(pause)
        proposal = agent.propose(night.brief())
        if proposal is None:
            note(f"{agent.name} has nothing left to try.")
            return
        refusal = screen(proposal, night)
        night.experiment(proposal, agent.name, refusal)
        refusals_in_a_row = refusals_in_a_row + 1 if refusal else 0


def screen(proposal: Proposal, night: Night) -> Verdict | None:
    """The verdict on a proposal that is not worth training."""
    if proposal.failure:
        return Verdict("crash", proposal.failure)
    try:
        ast.parse(proposal.script, "train.py")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return Verdict("crash", f"Not trained: it is not valid Python: {error}")
    if night.git.store(proposal.script) == night.incumbent.script:
        return Verdict("discard", "Not trained: train.py is unchanged.")
    return None


def make_agent(lab: Lab, settings: Settings) -> Agent:
    def visible_files() -> list[Path]:
        """Without the corpus, which holds the held-out text."""
        hidden = [settings.cache, *([Path(settings.data)] if settings.data else [])]
        files = Repository(lab.root).files()
        return [file for file in files if not any(file.resolve().is_relative_to(path) for path in hidden)]

    kind, colon, command = settings.agent.partition(":")
    if kind.lower() == "cmd" and colon:
        return CommandAgent(command, settings.agent_limit, lab.root, visible_files)
    if settings.agent.lower() == "search":
        from nightlab.agents.search import SearchAgent

        return SearchAgent(settings.seed)
    raise LabError(f"There is no agent {settings.agent!r}. Choose `search` or `cmd:COMMAND`.")
