"""Which edits are not worth training."""

import ast
import hashlib
from collections.abc import Sequence

from nightlab.night.verdict import Verdict
from nightlab.record.ledger import Run

UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def meaning_of(script: bytes) -> str:
    """The same for scripts that differ only in comments and layout. Empty for one that is not Python."""
    try:
        return hashlib.sha256(ast.dump(ast.parse(script)).encode()).hexdigest()[:16]
    except UNPARSABLE:
        return ""


def screen(script: bytes, meaning: str, incumbent: Run, tried: Sequence[Run]) -> Verdict | None:
    try:
        compile(script, "train.py", "exec", dont_inherit=True)
    except UNPARSABLE as error:
        return Verdict("crash", f"Not trained: it is not valid Python: {error}")
    if meaning == incumbent.meaning:
        return Verdict("discard", "Not trained: the code of train.py is unchanged.")
    for run in tried:
        if run.meaning == meaning and run.total_seconds and run.status != "disturbed":
            explanation = f"Not trained: the same code ran as {run.commit[:7]}. {run.verdict}"
            return Verdict("crash" if run.status == "crash" else "discard", explanation)
    return None
