"""One run, found by its number or commit, as text for a terminal."""

from collections.abc import Mapping, Sequence

from nightlab.errors import LabError
from nightlab.record.ledger import ROWS, Ledger, Run, experiments
from nightlab.record.page import facts_of
from nightlab.record.watch import plot
from nightlab.text import last_lines, one_line, printable

SHORTEST_PREFIX = 4
LOG_LINES, EARLIER_LOG_LINES, CURVE_WIDTH = 20, 5, 70


def find_run(ledger: Ledger, name: str, tag: str | None) -> Run:
    """A number belongs to one night. A commit is looked for in all of them, unless one is named."""
    night = ledger.night(tag)
    numbered = {str(number): run for number, run in enumerate(experiments(ledger.runs(night.tag)))}
    if name in numbered:
        return numbered[name]
    matches = [
        run
        for each in ([night] if tag else ledger.nights())
        for run in ledger.runs(each.tag)
        if len(name) >= SHORTEST_PREFIX and run.commit.startswith(name.lower()) and run.status != "repeat"
    ]
    if len(commits := sorted({run.commit[:12] for run in matches})) > 1:
        raise LabError(f"{name} is the start of several commits: {', '.join(commits)}.")
    if not matches:
        raise LabError(
            f"There is no run {name!r}. Night {night.tag} has runs 0 to {len(numbered) - 1}. "
            f"A commit needs its first {SHORTEST_PREFIX} characters or more."
        )
    return min(matches, key=lambda run: (run.status not in ROWS, not run.parent))  # the one that made the commit


def earlier_attempts(run: Run, runs: Sequence[Run]) -> list[Run]:
    """The crashes that it repairs, the first one first."""
    crashed = next((each for each in runs if each.id == run.repairs), None)
    return [*earlier_attempts(crashed, runs), crashed] if crashed else []


def describe_run(ledger: Ledger, run: Run, diffs: Mapping[str, str], whole_log: bool) -> str:
    runs, outcome = ledger.runs(run.tag), ledger.outcome(run)
    numbered = experiments(runs)
    name = f"run {numbered.index(run)}" if run in numbered else "an attempt"
    lines = [
        f"{name} of night {run.tag}: {one_line(run.description)}",
        f"{run.status} {run.commit[:7]}, proposed by {one_line(run.proposer)}",
        run.verdict,
        facts_of(run, outcome),
    ]
    for other in runs:
        if other.commit == run.commit and other.id != run.id:
            lines.append(f"{other.status}: {other.verdict}")
        elif other.repairs == run.id and other.status in ROWS:
            lines.append(f"Its repair is {other.commit[:7]}.")
    curve, log = outcome.get("curve", []), outcome.get("log", "")
    seconds = curve[-1][0] if curve else 0
    sections = {
        "memo": run.memo,
        "diff": diffs.get(run.commit, ""),
        f"training loss over {seconds:.1f} s": "\n".join(plot(curve, seconds, CURVE_WIDTH)) if seconds else "",
        "log" if whole_log else "end of the log": log if whole_log else last_lines(log, LOG_LINES),
    }
    for count, crashed in enumerate(earlier_attempts(run, runs), 1):
        ending = last_lines(ledger.outcome(crashed).get("log", ""), EARLIER_LOG_LINES)
        parts = (crashed.verdict, diffs.get(crashed.commit), ending)
        sections[f"earlier attempt {count}, {crashed.commit[:7]}"] = "\n".join(filter(None, parts))
    lines += [f"\n== {title}\n{text.rstrip()}" for title, text in sections.items() if text.strip()]
    return printable("\n".join(lines))
