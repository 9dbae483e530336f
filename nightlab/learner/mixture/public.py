"""Subjects from public data sets, read in part from their parquet files on the Hugging Face Hub."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from nightlab.corpus.download import TINYSTORIES, Dataset, find_remote, open_remote
from nightlab.corpus.tables import NoTextColumn, parquet_values
from nightlab.errors import LabError
from nightlab.text import one_line

SPEAKERS = {"system": "System", "human": "User", "user": "User", "gpt": "Assistant", "assistant": "Assistant"}


def _plain(cell: Any) -> str:
    return str.strip(cell)  # a TypeError for anything but text


def _dialogue(turns: Any) -> str:
    return "\n".join(f"{SPEAKERS.get(turn['from'], turn['from'])}: {_plain(turn['value'] or '')}" for turn in turns)


def _bare_game(cell: Any) -> str:
    """Nothing for a game with an engine's comments."""
    return "" if "{" in (moves := _plain(cell)) else moves


@dataclass(frozen=True)
class PublicSet:
    credit: str
    repository: str
    revision: str
    files: str  # a glob
    column: str
    as_text: Callable[[Any], str] = _plain

    def open(self, dice: Random) -> tuple[str, Iterator[str]]:
        """Its credit, with the commit that is read, and its documents."""
        dataset, names = find_remote(self.repository, self.revision, self.files)
        if not names:
            raise self._changed(f"It has no file like {self.files}.")
        dice.shuffle(names)
        credit = f"{self.credit} From {self.repository} on the Hugging Face Hub, at {dataset.revision}."
        return credit, (text for name in names for text in self._documents(dataset, name, dice))

    def _documents(self, dataset: Dataset, name: str, dice: Random) -> Iterator[str]:
        with open_remote(dataset, name) as content:
            try:
                yield from map(
                    self._document, parquet_values(content, Path(self.repository, name), self.column, dice=dice)
                )
            except NoTextColumn as error:
                raise self._changed(error.finding) from None

    def _document(self, cell: Any) -> str:
        try:
            return self.as_text(cell)
        except (TypeError, KeyError):
            raise self._changed(f"Its column `{self.column}` holds {one_line(repr(cell), 120)}.") from None

    def _changed(self, finding: str) -> LabError:
        return LabError(
            f"{self.repository} is not laid out as nightlab expects. {finding} "
            "Choose the other subjects, or upgrade nightlab."
        )


PUBLIC = {
    "stories": PublicSet(
        "TinyStories, by Ronen Eldan and Yuanzhi Li, as cleaned by Andrej Karpathy. Licence: CDLA-Sharing-1.0.",
        TINYSTORIES.repository,
        TINYSTORIES.revision,
        next(iter(TINYSTORIES.checksums)),
        "text",
    ),
    "chat": PublicSet(
        "OpenHermes-2.5, compiled by Teknium. Licence: none for the whole; each of its sources has its own terms.",
        "teknium/OpenHermes-2.5",
        "refs/convert/parquet",  # the Hub's own conversion: the original is one JSON array
        "default/*train/*.parquet",
        "conversations",
        _dialogue,
    ),
    "reasoning": PublicSet(
        "OpenThoughts-114k, by the Open Thoughts team. Licence: Apache-2.0.",
        "open-thoughts/OpenThoughts-114k",
        "main",
        "data/train-*.parquet",
        "conversations",
        _dialogue,
    ),
    "wikipedia": PublicSet(
        "English Wikipedia of 1 November 2023, by its contributors. Licence: CC BY-SA 3.0 and GFDL.",
        "wikimedia/wikipedia",
        "main",
        "20231101.en/train-*.parquet",
        "text",
    ),
    "lichess": PublicSet(
        "Rated games of 2014 from the Lichess open database. Licence: CC0-1.0.",
        "Lichess/standard-chess-games",
        "main",
        "data/year=2014/*/*.parquet",
        "movetext",
        _bare_game,
    ),
}
