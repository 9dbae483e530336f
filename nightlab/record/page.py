"""The report's page: a summary as HTML, and the runs as JSON for its script to draw."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from nightlab.record.board import Board
from nightlab.record.ledger import Run, experiments
from nightlab.record.progress import Progress
from nightlab.record.summary import Summary
from nightlab.text import one_line, printable

SIGNATURE = "nightlab report"  # near the start of each file that we write, to tell it from a user's
TEMPLATES = Path(__file__).with_name("templates")
RUNS_GO_HERE = b"<!-- runs -->"


@dataclass(frozen=True)
class Allowance:
    """How much of a run the page holds."""

    characters: int  # of its diff, and of its log
    points: int  # of its curve


FULL, BRIEF, BARE = Allowance(6000, 200), Allowance(700, 24), Allowance(0, 0)
MOST_FULL, MOST_BRIEF = 100, 3000


def allowances(runs: Sequence[Run]) -> list[Allowance]:
    """Generous to the baseline, the latest keeps and the latest runs, so that a night of any length stays light."""
    keeps = [run.id for run in runs if run.status == "keep"]
    favoured = {*keeps[:1], *keeps[-MOST_FULL:]}
    return [
        FULL if age < MOST_FULL or run.id in favoured else BRIEF if age < MOST_BRIEF else BARE
        for age, run in zip(reversed(range(len(runs))), runs, strict=True)
    ]


def entry_of(run: Run, outcome: dict[str, Any], diff: str, allowance: Allowance) -> bytes:
    """Holds nothing that a later run can change, so it can be remembered."""
    log, most = printable(outcome.get("log", "")[-2 * allowance.characters - 1 :]).strip("\n"), allowance.characters
    curve = outcome.get("curve", [])
    stride = math.ceil(len(curve) / allowance.points) if curve and allowance.points else None
    return _json(
        {
            "id": run.id,
            "commit": run.commit[:7],
            "score": run.val_bpb and round(run.val_bpb, 6),
            "change": run.change and round(run.change, 6),
            "status": run.status,
            "description": one_line(run.description),
            "proposer": one_line(run.proposer, 40),
            "verdict": one_line(run.verdict, 600),
            "memo": one_line(run.memo, most) if most else "",
            "repairs": run.repairs,
            "behind": run.behind,
            "facts": facts_of(run, outcome),
            "diff": printable(diff[:most]),
            "isDiffCut": len(diff) > most,
            "log": log[max(0, len(log) - most) :],
            "isLogCut": len(log) > most,
            "curve": curve[::-stride][::-1] if stride else [],
        }
    )


def facts_of(run: Run, outcome: dict[str, Any]) -> str:
    if not outcome:
        return "Not trained."
    memory = f", {run.memory_gb:.1f} GB" if run.memory_gb else ""
    worker = f", worker {one_line(outcome['worker'])}" if outcome.get("worker") else ""
    return (
        f"Trained for {run.training_seconds:.1f} s of {run.total_seconds:.1f} s, on {outcome['tokens']:,} tokens"
        f"{memory}, seed {outcome['seed']}{worker}. "
        f"Sandbox protections: {', '.join(outcome['protections']) or 'none'}."
    )


def entries_of_file(board: Board) -> list[bytes]:
    return [
        _json(
            {
                "id": number,
                "commit": one_line(row.commit, 12),
                "score": row.val_bpb,
                "change": board.changes[number],
                "status": one_line(row.status, 20) or "no status",
                "description": one_line(row.description, FULL.characters),
            }
        )
        for number, row in enumerate(board.rows)
    ]


def render(
    board: Board, summary: Summary, entries: Sequence[bytes], notes: Sequence[str] = (), adopt: str = ""
) -> bytes:
    progress = Progress.of(board)
    overview = {
        "night": board.runs[0].tag if board.runs else None,
        "numbered": [run.id for run in experiments(board.runs)] or list(range(len(board.rows))),
        "changesKept": list(board.kept_changes),
        "withinNoise": sorted(board.within_noise),
        "progress": progress and vars(progress),
    }
    html = _template().render(board=board, summary=summary, notes=notes, adopt=adopt, overview=overview)
    before, after = html.encode(errors="replace").split(RUNS_GO_HERE)  # megabytes, which Jinja need not copy
    return b"".join([before, b"[", b",\n".join(entries), b"]", after])


def _json(value: object) -> bytes:
    """With nothing that could end the script element that holds it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="replace")


@cache
def _template() -> Template:
    page, style, *scripts = (
        (TEMPLATES / name).read_text("utf-8") for name in ("page.html", "page.css", "plots.js", "runs.js")
    )
    script = "\n".join(scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    constants = {"signature": SIGNATURE, "style": style, "script": script, "digest": digest}
    return Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(page, constants)
