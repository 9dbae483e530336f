"""From an edited script and what the agent said about it, to a Proposal."""

import re

from nightlab.agents.agent import Brief, Proposal
from nightlab.text import printable

MAX_SCRIPT_BYTES = 2**20
LABELLED = re.compile(r"[\s*_`>-]*(change|memo)[*_`]*:[*_`]*\s*(.*)", re.IGNORECASE)  # models like to add Markdown


def starting_script(brief: Brief) -> bytes:
    return brief.repair.script if brief.repair else brief.script


def proposal_from(brief: Brief, script: bytes, reply: str) -> Proposal:
    """The description is the last line labelled `Change:`, or else the last line."""
    said = {"plain": "", "change": "", "memo": ""}
    for line in filter(str.strip, printable(reply).splitlines()):
        if labelled := LABELLED.match(line):
            said[labelled[1].lower()] = labelled[2]
        else:
            said["plain"] = line
    description = said["change"] or said["plain"] or "(no description)"
    if script == starting_script(brief):
        return Proposal(script, f"(no edit) {description}", said["memo"])
    return Proposal(script, description, said["memo"])


def no_edit(brief: Brief, why: str) -> Proposal:
    return Proposal(starting_script(brief), f"(no edit: {why})")
