"""The ledger: the truth about every night and run, in SQLite."""

import json
import sqlite3
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Literal, Self

from nightlab.errors import LabError

FORMAT_VERSION = 1
SCHEMA = f"""
BEGIN;
CREATE TABLE nights (
    tag TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, data TEXT NOT NULL, head_script TEXT NOT NULL
);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, tag TEXT NOT NULL REFERENCES nights, proposer TEXT NOT NULL,
    "commit" TEXT NOT NULL, script TEXT NOT NULL, description TEXT NOT NULL, status TEXT NOT NULL,
    verdict TEXT NOT NULL, val_bpb REAL, memory_gb REAL NOT NULL, finished REAL NOT NULL
);
CREATE INDEX runs_by_tag ON runs (tag);
CREATE TABLE outcomes (run INTEGER PRIMARY KEY REFERENCES runs, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class NightRecord:
    tag: str
    fingerprint: dict[str, str]
    data: str
    head_script: str  # the blob of the train.py that the user had committed when the night began


@dataclass(frozen=True)
class Run:
    tag: str
    proposer: str  # `baseline`, `try` or an agent's name
    commit: str
    script: str  # the blob of its train.py
    description: str
    status: Literal["keep", "discard", "crash"]
    verdict: str
    val_bpb: float | None
    memory_gb: float
    finished: float  # Unix time
    id: int | None = None


RUN_COLUMNS = ", ".join(f'"{field.name}"' for field in fields(Run))


class Ledger:
    def __init__(self, path: Path) -> None:
        try:
            self._database = sqlite3.connect(path, timeout=60)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(SCHEMA)
        except sqlite3.DatabaseError as error:
            raise LabError(f"Can't open the ledger {path}: {error}.") from None
        if version > FORMAT_VERSION:
            raise LabError(f"{path} was written by a newer nightlab (format {version}). Upgrade nightlab.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def nights(self) -> list[NightRecord]:
        """The most recently active first."""
        rows = self._database.execute(
            "SELECT tag, fingerprint, data, head_script FROM nights JOIN runs USING (tag)"
            " GROUP BY tag ORDER BY max(id) DESC"
        )
        return [NightRecord(tag, json.loads(fingerprint), *rest) for tag, fingerprint, *rest in rows]

    def runs(self, tag: str) -> list[Run]:
        rows = self._database.execute(f"SELECT {RUN_COLUMNS} FROM runs WHERE tag = ? ORDER BY id", [tag])
        return [Run(*row) for row in rows]

    def outcome(self, run: Run) -> dict[str, object]:
        """All that the referee said, with the curve and the log."""
        (text,) = self._database.execute("SELECT json FROM outcomes WHERE run = ?", [run.id]).fetchone()
        return dict(json.loads(text))

    def add(self, night: NightRecord, run: Run, outcome: dict[str, object]) -> Run:
        """One transaction, so a night exists only with its baseline, and a run only with its outcome."""
        with self._database as database:
            about = (night.tag, json.dumps(night.fingerprint), night.data, night.head_script)
            database.execute("INSERT OR IGNORE INTO nights VALUES (?, ?, ?, ?)", about)
            places = ", ".join("?" * len(fields(Run)))
            row = database.execute(f"INSERT INTO runs ({RUN_COLUMNS}) VALUES ({places})", astuple(run))
            database.execute("INSERT INTO outcomes VALUES (?, ?)", (row.lastrowid, json.dumps(outcome)))
        return replace(run, id=row.lastrowid)
