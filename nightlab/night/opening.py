"""Which night a command joins or begins, and from which commit."""

import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from nightlab.errors import LabError
from nightlab.night.repository import Repository
from nightlab.record.ledger import Ledger, NightRecord, Run
from nightlab.referee.arena import Arena

TAG = re.compile(r"\w[\w-]*(\.[\w-]+)*")
RESUME_WITHIN = 12 * 3600  # seconds since its last run, for a night that no --tag names


@dataclass(frozen=True)
class Opening:
    record: NightRecord
    start: str  # the baseline's commit
    why: str


def branch_of(tag: str) -> str:
    return f"autoresearch/{tag}"


def incumbent_of(runs: Sequence[Run]) -> Run:
    return next(run for run in reversed(runs) if run.status == "keep")


def check_tag(tag: str | None) -> None:
    if tag is not None and (not TAG.fullmatch(tag) or len(tag) > 60 or tag.endswith(".lock")):
        raise LabError(f"{tag!r} can't be a tag. Use up to 60 letters, digits, dashes and dots, as in jan2.")


def usual_device(ledger: Ledger, tag: str | None) -> str | None:
    """That of the night that is named, else of the latest."""
    nights = sorted(ledger.nights(), key=lambda night: night.tag != tag)
    return nights[0].fingerprint["device"] if nights else None


def choose_opening(
    git: Repository, ledger: Ledger, arena: Arena, tag: str | None, origin: str | None, working: bytes | None
) -> Opening:
    """`working` is the user's train.py, unless that is what is being tried."""
    head = git.commit_named("HEAD")
    committed = git.script_in(head)
    chosen = git.commit_named(origin) if origin else None
    nights = {night.tag: night for night in ledger.nights()}
    if tag is not None and tag in nights:
        return _resumed(nights[tag], ledger.runs(tag), arena, chosen)

    last = next((night for night in nights.values() if night.fingerprint == arena.fingerprint), None)
    runs = ledger.runs(last.tag) if last else []
    known = {run.script for run in runs if run.status == "keep"}
    continues = last is not None and committed in {last.head_script, *known}
    is_recent = bool(runs) and time.time() - runs[-1].finished < RESUME_WITHIN
    if last and tag is None and is_recent and (chosen == runs[0].commit if chosen else continues or working is None):
        return _resumed(last, runs, arena, chosen)
    if chosen is None and working is not None and git.store(working) not in {committed, *known}:
        usual = incumbent_of(runs).commit[:12] if continues else "HEAD"
        raise LabError(
            "train.py has uncommitted changes. Commit them to start from them, test them with "
            f"`nightlab try -m TEXT`, or leave them aside with `--from {usual}`."
        )

    if git.find("refs/heads/autoresearch"):
        raise LabError("Your branch `autoresearch` is in the way of `autoresearch/<tag>`. Rename it: git branch -m")
    if tag is None:
        today = f"{time.strftime('%b').lower()}{time.localtime().tm_mday}"
        tags = itertools.chain([today], (f"{today}-{number}" for number in itertools.count(2)))
        tag = next(each for each in tags if each not in nights and not _has_branch(git, each))
    elif _has_branch(git, tag):
        raise LabError(f"The branch {branch_of(tag)} exists and is not in this lab's ledger. Choose another --tag.")
    record = NightRecord(tag, arena.fingerprint, arena.defining_settings, arena.corpus.name, committed)
    if chosen:
        return Opening(record, chosen, f"starts from {chosen[:7]} ({origin})")
    if last and continues:
        best = incumbent_of(runs).commit
        return Opening(record, best, f"starts from {best[:7]}, the best of night {last.tag}")
    why, latest = f"starts from {head[:7]} (HEAD)", next(iter(nights.values()), None)
    if latest and (changed := [name for name, was in latest.fingerprint.items() if arena.fingerprint[name] != was]):
        why += f", and can't be compared with night {latest.tag}, which had another {' and '.join(changed)}"
    return Opening(record, head, why)


def _has_branch(git: Repository, tag: str) -> bool:
    return git.find(f"refs/heads/{branch_of(tag)}") is not None


def check_comparable(night: NightRecord, arena: Arena) -> None:
    for setting, was in night.fingerprint.items():
        if (now := arena.fingerprint[setting]) != was:
            if setting == "data":
                was, now = f"{night.data} ({was[:8]})", f"{arena.corpus.name} ({now[:8]})"
            raise LabError(
                f"Night {night.tag} ran with {setting} {was}, and now it is {now}. "
                "Their scores can't be compared: restore the setting, or choose another --tag."
            )


def _resumed(night: NightRecord, runs: list[Run], arena: Arena, chosen: str | None) -> Opening:
    check_comparable(night, arena)
    start = runs[0].commit
    if chosen not in (None, start):
        raise LabError(f"Night {night.tag} started from {start[:7]}. Choose another --tag to use --from.")
    return Opening(night, start, f"resumes from {incumbent_of(runs).commit[:7]}")
