"""The report's first screen: what happened, in a sentence and a few figures."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from nightlab.record.board import Board, finding_of
from nightlab.record.ledger import Run

SHORTEST_STOP, LONGEST_WAIT = 60, 1800  # seconds between two runs


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    remark: str
    tone: str = ""  # good or bad


@dataclass(frozen=True)
class Summary:
    headline: str
    detail: str
    figures: Sequence[Figure] = ()


def running_seconds(runs: Sequence[Run]) -> float:
    """The runs and the waits between them. A wait of over ten times the usual one for a proposal was a stop."""
    waits = [(max(0.0, run.finished - run.total_seconds - last.finished), run) for last, run in pairwise(runs)]
    usual = statistics.median_low([wait for wait, run in waits if run.parent] or [0.0])
    longest = min(max(SHORTEST_STOP, 10 * usual), LONGEST_WAIT)
    # Runs on different workers overlap.
    own = (min(run.total_seconds, max(0.0, run.finished - last.finished)) for last, run in pairwise(runs))
    return runs[0].total_seconds + sum(own) + sum(wait for wait, _ in waits if wait <= longest)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min"


def summarize_night(board: Board, dollars: float) -> Summary:
    last = board.runs[-1]
    start, seconds = last.level + last.gain, running_seconds(board.runs)
    if board.kept_changes:
        headline = f"val_bpb {'fell' if last.gain > 0 else 'rose'} by {_give_or_take(abs(last.gain), last.gain_sd)}"
        doubt = "" if abs(last.gain) > 2 * last.gain_sd else " That could be noise alone."
        detail = (
            f"From {start:.4f} to {last.level:.4f} ({-last.gain / start:+.2%}).{doubt} "
            "Estimated from all of the night's runs; ± is one standard deviation."
        )
    else:
        headline = "No change was kept"
        detail = f"The baseline stands at {_give_or_take(last.level, last.level_sd)}."
    trained = sum(run.training_seconds / run.workers for run in board.runs if run.status != "disturbed")
    audit = f"and {duration(board.audit.seconds)} for the audit" if board.audit else "stops left out"
    figures = [
        _audit(board),
        _tally(board),
        Figure("Time running", duration(seconds), audit),
        Figure(
            "Spent training",
            f"{trained / seconds if seconds else 0:.0%}",
            "of the time running" + ", by each worker" * (last.workers > 1),
        ),
        Figure("Cost", f"${dollars:,.2f}", "charged for the agent"),
    ]
    return Summary(headline, detail, figures)


def summarize_file(board: Board) -> Summary:
    if not board.rows:
        return Summary("No experiments yet", "The file has no rows.")
    start, end = (row.val_bpb if row else None for row in (board.baseline, board.best))
    if start is None:
        return Summary("No run has a score", "Zero, N/A and an empty cell mean no score.", [_tally(board)])
    figures = [Figure("Baseline", f"{start:.6f}", "the first run with a score"), _tally(board)]
    if end is None or end >= start:
        return Summary("No kept run beat the baseline", "A results file holds no audit, hours or cost.", figures)
    # The difference between two runs is noisier than one by the root of two.
    gain = f"{start - end:.4g}" if board.noise is None else _give_or_take(start - end, board.noise * 2**0.5)
    doubt = "Give --noise to see which keeps may be luck." if board.noise is None else "The ± follows from --noise."
    detail = (
        f"From {start:.4f} to {end:.4f} ({end / start - 1:+.2%}). These are single runs, and the lowest of many "
        f"tends to be lucky. {doubt} A results file holds no audit, hours or cost."
    )
    figures.insert(1, Figure("Best", f"{end:.6f}", "the lowest score that was kept", "good"))
    return Summary(f"val_bpb fell by {gain}", detail, figures)


def _give_or_take(value: float, margin: float) -> str:
    decimals = 4 if margin >= 2e-4 else 6
    return f"{value:.{decimals}f} ± {margin:.{decimals}f}"


def _audit(board: Board) -> Figure:
    if (audit := board.audit) is None:
        return Figure("Audit", "None yet", "run nightlab audit" if board.kept_changes else "nothing to test")
    remark = f"It {finding_of(audit)}. On the test split, with {len(audit.best)} seeds each and a 95% interval."
    if not audit.commit.startswith(board.rows[board.keeps[-1]].commit):
        remark += f" It tested {audit.commit[:7]}, before the last keep."
    tone = "" if abs(audit.gain) <= audit.margin else "good" if audit.gain > 0 else "bad"
    return Figure("Audited gain", _give_or_take(audit.gain, audit.margin), remark, tone)


def _tally(board: Board) -> Figure:
    tried = len(board.rows) - (board.baseline is not None)
    remarks = [f"{sum(row.val_bpb is None for row in board.rows):,} without a score"]
    if board.within_noise:
        remarks.insert(0, f"{len(board.within_noise):,} kept within the noise")
    return Figure("Changes kept", f"{len(board.kept_changes):,} of {tried:,}", ", ".join(remarks))
