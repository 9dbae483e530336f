"""Two subjects from the installed Python: its docstrings, and the files that have few of them."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from random import Random

from nightlab.corpus.builtin import installed_files, read_source

MAX_CODE_CHARS = 50_000  # so that a small subject still draws on many files
PROSE_SHARE = 0.02  # a file with more goes to prose and not to code, or one would teach the other's held-out text
TRIPLE_QUOTED = re.compile(r'"""(.*?)"""', re.DOTALL)  # parsing every file would take many times as long
SENTENCES = re.compile(r"[A-Z].{60,}[.?!]")
NOT_PROSE = re.compile(r"[^A-Za-z ,.']")


def code(dice: Random) -> Iterator[str]:
    short = (text for text in _shuffled_source(dice) if len(text) <= MAX_CODE_CHARS)
    return filter(_first_sightings(), (text for text in short if not _paragraphs(text)))


def prose(dice: Random) -> Iterator[str]:
    """A document is one file's paragraphs, less those that have appeared before."""
    is_new = _first_sightings()
    return ("\n\n".join(filter(is_new, _paragraphs(text))) for text in _shuffled_source(dice))


def _shuffled_source(dice: Random) -> Iterable[str]:
    files = sorted(installed_files(), key=str)
    dice.shuffle(files)
    return read_source(files)


def _paragraphs(source: str) -> list[str]:
    """The docstrings' paragraphs that are plain sentences, or none if they are too little of the file."""
    blocks = (block for quoted in TRIPLE_QUOTED.findall(source) for block in quoted.split("\n\n"))
    lines = filter(SENTENCES.fullmatch, (" ".join(block.split()) for block in blocks))
    paragraphs = [line for line in lines if len(NOT_PROSE.findall(line)) <= 0.05 * len(line)]
    return paragraphs if sum(map(len, paragraphs)) > PROSE_SHARE * len(source) else []


def _first_sightings() -> Callable[[str], bool]:
    seen: set[bytes] = set()

    def is_new(text: str) -> bool:
        before = len(seen)
        seen.add(hashlib.sha256(text.encode()).digest())
        return len(seen) > before

    return is_new
