"""The ledger: the truth about every night and run, in SQLite."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from nightlab.errors import LabError

FORMAT_VERSION = 1
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS nights (
    tag TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, settings TEXT NOT NULL, data TEXT NOT NULL,
    head_script TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY, tag TEXT NOT NULL REFERENCES nights, proposer TEXT NOT NULL,
    "commit" TEXT NOT NULL, script TEXT NOT NULL, parent TEXT NOT NULL, meaning TEXT NOT NULL,
    description TEXT NOT NULL, memo TEXT NOT NULL, repairs INTEGER REFERENCES runs,
    status TEXT NOT NULL, verdict TEXT NOT NULL, val_bpb REAL, change REAL,
    level REAL NOT NULL, level_sd REAL NOT NULL, noise REAL NOT NULL, gain REAL NOT NULL, gain_sd REAL NOT NULL,
    memory_gb REAL NOT NULL, training_seconds REAL NOT NULL, total_seconds REAL NOT NULL, finished REAL NOT NULL,
    behind INTEGER NOT NULL, workers INTEGER NOT NULL, has_compiled INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS runs_by_tag ON runs (tag);
CREATE TABLE IF NOT EXISTS outcomes (run INTEGER PRIMARY KEY REFERENCES runs, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS under_way (
    tag TEXT NOT NULL, proposer TEXT NOT NULL, script BLOB NOT NULL, base BLOB NOT NULL,
    description TEXT NOT NULL, memo TEXT NOT NULL, repairs INTEGER, id INTEGER PRIMARY KEY
);
CREATE TABLE IF NOT EXISTS spending (tag TEXT PRIMARY KEY, dollars REAL NOT NULL);
CREATE TABLE IF NOT EXISTS hints (id INTEGER PRIMARY KEY, tag TEXT, text TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS audits (id INTEGER PRIMARY KEY, tag TEXT NOT NULL REFERENCES nights, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

Status = Literal["keep", "discard", "crash", "repeat", "disturbed", "overtaken"]
ROWS = ("keep", "discard", "crash")  # an edit that was disturbed or overtaken runs again, and that run is its row


@dataclass(frozen=True)
class NightRecord:
    tag: str
    fingerprint: dict[str, str]
    settings: dict[str, Any]  # those that made the fingerprint
    data: str
    head_script: str  # the blob of the train.py that the user had committed when the night began


@dataclass(frozen=True)
class Edit:
    """A proposal on its way to a verdict."""

    proposer: str
    script: bytes
    base: bytes  # the train.py that it changes
    description: str
    memo: str = ""
    repairs: int | None = None  # the crashed run that it takes the place of
    id: int | None = None  # while the ledger has it as under way


@dataclass(frozen=True, kw_only=True)
class Run:
    tag: str
    proposer: str  # `baseline`, `try`, an agent's name, or `nightlab` for a repeat
    commit: str
    script: str  # the blob of its train.py
    parent: str = ""  # the blob that it changed
    meaning: str = ""  # a hash of its code, without comments and layout
    description: str
    memo: str = ""
    repairs: int | None = None
    status: Status = "crash"  # until it has its verdict
    verdict: str = ""
    val_bpb: float | None = None
    change: float | None = None  # val_bpb, less its parent's level
    behind: int = 0  # the keeps that came while it ran
    # What the night believed after it:
    level: float = 0.0
    level_sd: float = 0.0
    noise: float = 0.0
    gain: float = 0.0
    gain_sd: float = 0.0
    memory_gb: float = 0.0
    training_seconds: float = 0.0
    total_seconds: float = 0.0  # 0 if it was not trained
    has_compiled: bool = False
    workers: int = 1  # that the night had when it ended
    finished: float = 0.0  # Unix time
    id: int | None = None


@dataclass(frozen=True)
class Audit:
    """Scores on the test split. They are never shown to an agent."""

    commit: str  # the best
    baseline: list[float]
    best: list[float]
    gain: float
    margin: float  # half of the 95% interval
    claimed: float
    seconds: float


RUN_FIELDS = [field.name for field in fields(Run)]
RUN_COLUMNS = ", ".join(f'"{name}"' for name in RUN_FIELDS)


def experiments(runs: Sequence[Run]) -> list[Run]:
    """The baseline, and the last attempt at each proposal, by number. A repair has the number of its crash."""
    rows: list[Run] = []
    crashes: dict[int | None, int] = {}
    for run in runs:
        if run.status in ROWS:
            number = crashes.pop(run.repairs, len(rows)) if run.repairs else len(rows)
            rows[number : number + 1] = [run]
            if run.status == "crash":
                crashes[run.id] = number
    return rows


class Ledger:
    """Safe to use from several threads."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with self._failing_clearly():
            self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(SCHEMA)
        if version > FORMAT_VERSION:
            raise LabError(f"{path} was written by a newer nightlab (format {version}). Upgrade nightlab.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._database.close()

    def nights(self) -> list[NightRecord]:
        """The most recently active first."""
        rows = self._query(
            "SELECT tag, fingerprint, settings, data, head_script FROM nights JOIN runs USING (tag)"
            " GROUP BY tag ORDER BY max(id) DESC"
        )
        return [NightRecord(tag, json.loads(marks), json.loads(used), *rest) for tag, marks, used, *rest in rows]

    def night(self, tag: str | None) -> NightRecord:
        """The one that is named, else the latest."""
        nights = self.nights()
        if found := [night for night in nights if tag in (None, night.tag)]:
            return found[0]
        tags = ", ".join(night.tag for night in nights) or "none"
        raise LabError(f"There is no night {tag!r}. This lab has: {tags}." if tag else "This lab has had no night yet.")

    def runs(self, tag: str) -> list[Run]:
        rows = self._query(f"SELECT {RUN_COLUMNS} FROM runs WHERE tag = ? ORDER BY id", tag)
        return [Run(**dict(zip(RUN_FIELDS, row, strict=True))) for row in rows]

    def keeps(self) -> dict[str, list[str]]:
        """Each night's kept commits, from its baseline to its incumbent."""
        keeps: dict[str, list[str]] = {}
        for tag, commit in self._query("""SELECT tag, "commit" FROM runs WHERE status = 'keep' ORDER BY id"""):
            keeps.setdefault(tag, []).append(commit)
        return keeps

    def outcome(self, run: Run) -> dict[str, Any]:
        """All that the referee said, with the curve and the log. Empty if the run was not trained."""
        return dict(json.loads(self._query("SELECT json FROM outcomes WHERE run = ?", run.id)[0][0]))

    def add(self, night: NightRecord, run: Run, outcome: dict[str, Any], settles: Edit | None = None) -> Run:
        """One transaction, so that an edit is either under way or recorded, and never both."""
        with self._transaction() as database:
            about = (night.tag, json.dumps(night.fingerprint), json.dumps(night.settings), *astuple(night)[3:])
            database.execute("INSERT OR IGNORE INTO nights VALUES (?, ?, ?, ?, ?)", about)
            places = ", ".join("?" * len(RUN_FIELDS))
            row = database.execute(f"INSERT INTO runs ({RUN_COLUMNS}) VALUES ({places})", astuple(run))
            database.execute("INSERT INTO outcomes VALUES (?, ?)", (row.lastrowid, json.dumps(outcome)))
            if settles:
                database.execute("DELETE FROM under_way WHERE id = ?", [settles.id])
        return replace(run, id=row.lastrowid)

    def begin(self, tag: str, edit: Edit) -> Edit:
        """An edit that is under way already takes its own place."""
        with self._transaction() as database:
            values = (tag, *astuple(edit))
            row = database.execute("INSERT OR REPLACE INTO under_way VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
        return replace(edit, id=row.lastrowid)

    def drop(self, edit: Edit) -> None:
        self._query("DELETE FROM under_way WHERE id = ?", edit.id)

    def under_way(self, tag: str) -> list[Edit]:
        return [Edit(*row[1:]) for row in self._query("SELECT * FROM under_way WHERE tag = ? ORDER BY id", tag)]

    def charge(self, tag: str, dollars: float) -> None:
        self._query(
            "INSERT INTO spending VALUES (?, ?) ON CONFLICT (tag) DO UPDATE SET dollars = dollars + ?",
            tag,
            dollars,
            dollars,
        )

    def spent(self, tag: str) -> float:
        return max(0.0, float(self._query("SELECT total(dollars) FROM spending WHERE tag = ?", tag)[0][0]))

    def add_hint(self, text: str) -> None:
        self._query("INSERT INTO hints (text) VALUES (?)", text)

    def hints(self, tag: str) -> list[str]:
        """A hint belongs to the first night that asks after it is given."""
        if self._query("SELECT 1 FROM hints WHERE tag IS NULL"):
            self._query("UPDATE hints SET tag = ? WHERE tag IS NULL", tag)
        return [text for (text,) in self._query("SELECT text FROM hints WHERE tag = ? ORDER BY id", tag)]

    def add_audit(self, tag: str, audit: Audit) -> None:
        self._query("INSERT INTO audits (tag, json) VALUES (?, ?)", tag, json.dumps(asdict(audit)))

    def audits(self, tag: str) -> list[Audit]:
        rows = self._query("SELECT json FROM audits WHERE tag = ? ORDER BY id", tag)
        return [Audit(**json.loads(text)) for (text,) in rows]

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._transaction() as database:
            return database.execute(statement, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._failing_clearly(), self._database:
            yield self._database

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise LabError(f"Can't use the ledger {self._path}: {error}.") from None
