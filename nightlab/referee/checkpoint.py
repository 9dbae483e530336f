"""A trained model on disk: a folder that holds all that is needed to build it again."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from nightlab.errors import LabError
from nightlab.files import remove_tree
from nightlab.referee.arena import Arena
from nightlab.text import note

FORMAT_VERSION = 1
WEIGHTS, CARD = "model.safetensors", "model.json"


@dataclass(frozen=True)
class Card:
    commit: str | None  # None for a manual run
    context: int
    budget: float  # train.py may size its model by this, and by the device
    device: str
    version: int = FORMAT_VERSION


def save_checkpoint(
    folder: Path, script: bytes, commit: str | None, arena: Arena, write_weights: Callable[[Path], object]
) -> None:
    """The folder is replaced whole or not at all. A failure is reported, and costs the run nothing else."""
    partial = folder.with_suffix(".partial")
    try:
        remove_tree(partial)
        shutil.copytree(arena.corpus.public, partial)
        (partial / "train.py").write_bytes(script)
        card = Card(commit, arena.context, arena.settings.budget, arena.device.kind)
        (partial / CARD).write_text(json.dumps(asdict(card), indent=1))
        write_weights(partial / WEIGHTS)
        for file in partial.iterdir():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        if folder.exists():
            remove_tree(folder.with_suffix(".old"))
            folder.rename(folder.with_suffix(".old"))
        partial.rename(folder)
        remove_tree(folder.with_suffix(".old"))
    except (OSError, LabError) as error:
        note(f"The model was not saved: {error}")
        remove_tree(partial)


def find_checkpoint(folder: Path) -> tuple[Path, Card] | None:
    for each in (folder, folder.with_suffix(".old")):  # the second, after a kill between two renames
        if (each / CARD).exists():
            try:
                fields = json.loads((each / CARD).read_text())
                if fields["version"] > FORMAT_VERSION:
                    raise LabError(f"{each} was written by a newer nightlab. Upgrade nightlab.")
                return each, Card(**fields)
            except (ValueError, TypeError, KeyError) as error:
                raise LabError(f"{each / CARD} is damaged: {error}") from None
    return None
