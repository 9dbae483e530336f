"""`nightlab report` and `show`, and the page that a night keeps up to date: the ledger, joined with git's diffs."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightlab.errors import LabError
from nightlab.files import write_atomically
from nightlab.lab import Lab
from nightlab.night.opening import incumbent_of
from nightlab.night.repository import Repository, restore_command
from nightlab.record import page
from nightlab.record.board import Board, source_of
from nightlab.record.ledger import Ledger, NightRecord, Run
from nightlab.record.show import describe_run, earlier_attempts, find_run
from nightlab.record.summary import summarize_file, summarize_night
from nightlab.referee.sandbox.probe import PROTECTIONS
from nightlab.text import note, one_line

PAGE, PICTURE = Lab(Path()).report.name, "progress.png"
DIFFS_AT_ONCE = 200
NO_DIFF = "(Git no longer has this commit.)"


@dataclass(frozen=True)
class Report:
    board: Board
    headline: str
    html: bytes

    def picture(self) -> bytes:
        from nightlab.record.picture import draw  # matplotlib takes most of a second to import

        return draw(self.board, self.headline)


class Reporter:
    """Keeps report.html up to date. A page that can't be written is mentioned once, and never stops a night."""

    def __init__(self, lab: Lab, git: Repository, ledger: Ledger, tag: str) -> None:
        self._lab, self._git, self._ledger, self._tag = lab, git, ledger, tag
        self._entries: dict[int | None, tuple[page.Allowance, bytes]] = {}
        self._always_held = set(PROTECTIONS)
        self._complaints: set[str] = set()

    def update(self) -> Path | None:
        """Returns the page, if it was written."""
        return self._publish(PAGE, lambda report: report.html)

    def finish(self) -> Path | None:
        """Also draws progress.png."""
        written = self.update()
        self._publish(PICTURE, Report.picture)
        return written

    def report(self, noise: float | None = None) -> Report:
        night, board = self._ledger.night(self._tag), Board.of_night(self._ledger, self._tag, noise)
        entries = self._entries_of(board.runs)
        summary, best = summarize_night(board, self._ledger.spent(self._tag)), incumbent_of(board.runs)
        adopt = restore_command(best.commit) if best.script != night.head_script else ""
        return Report(board, summary.headline, page.render(board, summary, entries, self._notes(night, board), adopt))

    def _publish(self, name: str, content_of: Callable[[Report], bytes]) -> Path | None:
        path = self._lab.root / name
        try:
            _check_ours(path)
            write_atomically(path, content_of(self.report()))
        except (LabError, OSError) as error:
            if str(error) not in self._complaints:
                self._complaints.add(str(error))
                note(f"{name} was not written: {error}")
            return None
        return path

    def _entries_of(self, runs: Sequence[Run]) -> list[bytes]:
        wanted = zip(runs, page.allowances(runs), strict=True)
        stale = [(run, allowance) for run, allowance in wanted if self._entries.get(run.id, [None])[0] is not allowance]
        for start in range(0, len(stale), DIFFS_AT_ONCE):
            batch = stale[start : start + DIFFS_AT_ONCE]
            diffs = diffs_of(self._git, [run for run, _ in batch])
            for run, allowance in batch:
                outcome = self._ledger.outcome(run)
                self._always_held &= set(outcome.get("protections", PROTECTIONS))
                diff = diffs[run.commit] if run.parent else ""
                self._entries[run.id] = allowance, page.entry_of(run, outcome, diff, allowance)
        return [self._entries[run.id][1] for run in runs]

    def _notes(self, night: NightRecord, board: Board) -> list[str]:
        held = ", ".join(can for name, can in PROTECTIONS.items() if name in self._always_held)
        gaps = ", ".join(can for name, can in PROTECTIONS.items() if name not in self._always_held)
        setting = ", ".join(f"{name} {value}" for name, value in (night.fingerprint | {"data": night.data}).items())
        ended = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(board.runs[-1].finished))
        return [
            one_line(f"Measured with {setting}. The last run ended at {ended}.", 1000),
            *([f"The sandbox held in every run, so that none could: {held}."] if held else []),
            *([f"The sandbox did not always prevent this. A run could: {gaps}."] if gaps else []),
        ]


def diffs_of(git: Repository, runs: Sequence[Run]) -> dict[str, str]:
    """By commit, for the runs that changed train.py. One process serves them all."""
    diffs = dict.fromkeys((run.commit for run in runs if run.parent), NO_DIFF)
    if not diffs:
        return diffs
    commits = "".join(f"{commit}\n" for commit in diffs).encode()
    output = git.run("diff-tree", "--stdin", "--always", "--patch", "--text", stdin=commits).decode(errors="replace")
    _, *pieces = re.split(r"^([0-9a-f]{40,64})\n", output, flags=re.MULTILINE)
    for commit, patch in zip(pieces[::2], pieces[1::2], strict=True):
        diffs[commit] = "".join(patch.partition("\n@@")[1:]).strip("\n")  # without the file's names
    return diffs


def write_report(lab: Lab, file: Path | None, tag: str | None, named: Path | None, noise: float | None) -> list[Path]:
    """Returns the files that it wrote."""
    source = source_of(lab, file, tag)
    path = named or (Path(PAGE) if file else lab.root / PAGE)
    picture = path.with_name(PICTURE) if path.name else path
    inputs = [each.resolve() for each in (file, lab.results, lab.ledger, lab.script) if each]
    if named is None:
        _check_ours(path)
    elif path == picture or path.resolve() in inputs or (path.exists() and not path.is_file()):
        raise LabError(f"The page can't take the place of {path}. Give -o another name, such as night.html.")
    if isinstance(source, Path):
        board = Board.of_file(source, noise)
        summary = summarize_file(board)
        report = Report(board, summary.headline, page.render(board, summary, page.entries_of_file(board)))
    else:
        with Ledger(lab.ledger) as ledger:
            report = Reporter(lab, Repository(lab.root), ledger, source).report(noise)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, report.html)
    try:
        _check_ours(picture)
    except LabError as error:
        note(str(error))
        return [path]
    write_atomically(picture, report.picture())
    return [path, picture]


def show_run(lab: Lab, name: str, tag: str | None, whole_log: bool) -> str:
    if not lab.ledger.exists():
        raise LabError(f"{lab.root} has had no night, so there is no run to show.")
    with Ledger(lab.ledger) as ledger:
        run = find_run(ledger, name, tag)
        diffs = diffs_of(Repository(lab.root), [run, *earlier_attempts(run, ledger.runs(run.tag))])
        return describe_run(ledger, run, diffs, whole_log)


def _check_ours(path: Path) -> None:
    if not (path.exists() or path.is_symlink()):
        return
    if path.is_file():
        with path.open("rb") as file:
            if re.search(rb'(content="|Software\0)' + page.SIGNATURE.encode(), file.read(256)):
                return
    raise LabError(
        f"{path} is not nightlab's, so it is left alone. Move it, or write elsewhere: nightlab report -o FOLDER/{PAGE}"
    )
