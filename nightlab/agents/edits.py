"""Search-and-replace blocks: how a model with no file tools edits train.py."""

import re
from collections.abc import Callable

from nightlab.agents.agent import Brief, Proposal
from nightlab.agents.reply import MAX_SCRIPT_BYTES, no_edit, proposal_from, starting_script

MAX_BLOCKS = 100
OPENING = re.compile(r"\s*<{3,} ?SEARCH\W*", re.IGNORECASE)
DIVIDER = re.compile(r"\s*={5,9}\s*")
CLOSING = re.compile(r"\s*>{3,} ?REPLACE\W*", re.IGNORECASE)
HOW = """\
You have no tools. Don't repeat the file: answer with one block like this for each place that you change.

<<<<<<< SEARCH
whole lines copied exactly from train.py, enough to match one place only
=======
the lines that replace them
>>>>>>> REPLACE"""


class BadEdit(Exception):
    """Says what is wrong in words that the model will see in its history."""


def ask_for_edits(brief: Brief, how: str = HOW) -> str:
    script = starting_script(brief).decode(errors="replace")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", script))])
    return f"This is train.py:\n\n{fence}python\n{script.rstrip()}\n{fence}\n\n{how}"


def proposal_from_blocks(brief: Brief, reply: str) -> Proposal:
    """All of the reply's blocks are applied, or none."""
    script = starting_script(brief).decode(errors="surrogateescape")
    newline = "\r\n" if "\r\n" in script else "\n"
    lines = script.split(newline)
    try:
        blocks, prose = _parse(reply.encode(errors="replace").decode().rpartition("</think>")[2])
        for old, new in blocks:
            lines = _replace(lines, old, new)
    except BadEdit as error:
        return no_edit(brief, str(error))
    edited = newline.join(lines).encode(errors="surrogateescape")
    if len(edited) > MAX_SCRIPT_BYTES:
        return no_edit(brief, "the edit makes train.py larger than 1 MB")
    return proposal_from(brief, edited, "\n".join([_summary(*blocks[0]), *prose]))


def _parse(reply: str) -> tuple[list[tuple[list[str], list[str]]], list[str]]:
    blocks: list[tuple[list[str], list[str]]] = []
    prose: list[str] = []
    into = prose
    for line in re.split(r"\r?\n", reply):
        if into is prose and OPENING.fullmatch(line):
            blocks.append(([], []))
            into = blocks[-1][0]
        elif blocks and into is blocks[-1][0] and DIVIDER.fullmatch(line):
            into = blocks[-1][1]
        elif blocks and into is blocks[-1][1] and CLOSING.fullmatch(line):
            into = prose
        elif not line.startswith("```"):
            into.append(line)
    if into is not prose:
        raise BadEdit("a SEARCH/REPLACE block was not closed")
    if not blocks:
        raise BadEdit("the reply had no SEARCH/REPLACE block")
    if len(blocks) > MAX_BLOCKS:
        raise BadEdit(f"the reply had more than {MAX_BLOCKS} blocks")
    # A small model may repeat itself.
    return [block for at, block in enumerate(blocks) if block not in blocks[:at]], prose


def _replace(lines: list[str], old: list[str], new: list[str]) -> list[str]:
    """Looks for the exact lines, then for them at any indentation, then for part of one line."""
    if not "".join(old).strip():
        raise BadEdit("a SEARCH part was empty")
    if (at := _only_place(lines, old, str)) is not None:
        return [*lines[:at], *new, *lines[at + len(old) :]]
    old, new = _trimmed(old), _trimmed(new)
    if (at := _only_place(lines, old, str.strip)) is not None:
        given, wanted = _indent(old[0]), _indent(lines[at])
        moved = [wanted + line.removeprefix(given) if line.strip() else "" for line in new]
        return [*lines[:at], *moved, *lines[at + len(old) :]]
    part = re.compile(rf"(?<![\w.]){re.escape(old[0].strip())}(?![\w.])")  # `lr = 1` is no part of `head_lr = 1.5`
    found = [(at, match) for at, line in enumerate(lines) for match in part.finditer(line)]
    if len(old) == len(new) == len(found) == 1:
        at, match = found[0]
        return [*lines[:at], lines[at][: match.start()] + new[0].strip() + lines[at][match.end() :], *lines[at + 1 :]]
    raise BadEdit(f"the SEARCH lines are not in train.py: {old[0].strip()}")


def _only_place(lines: list[str], old: list[str], normal: Callable[[str], str]) -> int | None:
    have, want = list(map(normal, lines)), list(map(normal, old))
    places = [at for at, line in enumerate(have) if line == want[0] and have[at : at + len(want)] == want]
    if len(places) > 1:
        raise BadEdit(f"the SEARCH lines match {len(places)} places in train.py: {old[0].strip()}")
    return places[0] if places else None


def _trimmed(lines: list[str]) -> list[str]:
    filled = [at for at, line in enumerate(lines) if line.strip()]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def _indent(line: str) -> str:
    return line.removesuffix(line.lstrip())


def _summary(old: list[str], new: list[str]) -> str:
    """The description, for a model that gives none."""
    removed, added = (
        " ".join(line for line in these if line not in those) for these, those in ((old, new), (new, old))
    )
    return f"{removed.strip() or '(nothing)'} -> {added.strip() or '(nothing)'}"
