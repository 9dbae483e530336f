"""Which trained models a lab keeps: each night's best, and the last manual run's."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nightlab.errors import LabError
from nightlab.files import remove_tree
from nightlab.lab import Lab
from nightlab.record.ledger import Ledger, NightRecord
from nightlab.referee.arena import Arena
from nightlab.referee.checkpoint import Card, find_checkpoint, save_checkpoint
from nightlab.text import note


def model_folder(lab: Lab, night: NightRecord, commit: str) -> Path:
    conditions = hashlib.sha256(json.dumps(night.fingerprint).encode()).hexdigest()[:8]
    return lab.models / f"{commit[:12]}-{conditions}"


def hold_weights(place: Path, weights: Path) -> None:
    """Takes them from a run's folder, to wait for its verdict."""
    try:
        shutil.move(weights, place)
    except OSError as error:
        note(f"The model was not saved: {error}")
        place.unlink(missing_ok=True)


def save_model(held: Path, arena: Arena, night: NightRecord, commit: str, script: bytes) -> None:
    if held.exists():
        save_checkpoint(model_folder(arena.lab, night, commit), script, commit, arena, partial(shutil.move, held))


def best_saved(lab: Lab, night: NightRecord, keeps: Sequence[str]) -> tuple[Path, Card] | None:
    """The incumbent's, unless saving that failed."""
    folders = (model_folder(lab, night, commit) for commit in reversed(keeps))
    return next(filter(None, map(find_checkpoint, folders)), None)


def remove_surpassed(lab: Lab, ledger: Ledger, night: NightRecord) -> None:
    """An earlier night's best goes too, once a night that started from it has saved a better one."""
    keeps = ledger.keeps()
    saved = {each.tag: best_saved(lab, each, keeps[each.tag]) for each in ledger.nights()}
    wanted, start = {found[0] for found in saved.values() if found}, keeps[night.tag][0]
    if (best := saved[night.tag]) and best[1].commit != start:
        wanted.discard(model_folder(lab, night, start))
    for folder in lab.models.glob("????????????-*"):
        if folder not in wanted:
            remove_tree(folder)


def find_model(lab: Lab, tag: str | None, manual: bool) -> tuple[Path, Card]:
    """The best of the night that is named or latest. A lab without nights has only a manual run's."""
    if not manual and lab.ledger.exists():
        with Ledger(lab.ledger) as ledger:
            if tag or ledger.nights():
                night = ledger.night(tag)
                *_, commit = keeps = ledger.keeps()[night.tag]
                if found := best_saved(lab, night, keeps):
                    if found[1].commit != commit:
                        note(f"The model of {commit[:7]} was not saved, so this is that of {str(found[1].commit)[:7]}.")
                    return found
                raise LabError(
                    f"No model is saved for {commit[:7]}, the best of night {night.tag}. Either its train.py gives "
                    "evaluate_bpb no torch.nn.Module, or saving failed (`nightlab show` has its log), or a later "
                    "night has surpassed it."
                )
    if tag is None and (found := find_checkpoint(lab.manual_model)):
        return found
    raise LabError("This lab has no such model. Train one with `nightlab run` or `python train.py`.")
