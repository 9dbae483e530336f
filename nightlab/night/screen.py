"""Which edits are not worth training."""

import ast
import hashlib
from collections.abc import Sequence

from nightlab.errors import UNPARSABLE
from nightlab.night.verdict import Verdict
from nightlab.record.ledger import ROWS, Run


def meaning_of(script: bytes) -> str:
    """The same for scripts that differ only in comments and layout. Empty for one that is not Python."""
    try:
        return hashlib.sha256(ast.dump(ast.parse(script)).encode()).hexdigest()[:16]
    except UNPARSABLE:
        return ""


def screen(script: bytes, meaning: str, incumbent: Run, tried: Sequence[Run], running: Sequence[Run]) -> Verdict | None:
    try:
        compile(script, "train.py", "exec", dont_inherit=True)
    except UNPARSABLE as error:
        return Verdict("crash", f"Not trained: it is not valid Python: {error}")
    if meaning == incumbent.meaning:
        return Verdict("discard", "Not trained: the code of train.py is unchanged.")
    for run in tried:
        if run.meaning == meaning and run.total_seconds and run.status in ROWS:
            explanation = f"Not trained: the same code ran as {run.commit[:7]}. {run.verdict}"
            return Verdict("crash" if run.status == "crash" else "discard", explanation)
    if twin := next((run for run in running if run.meaning == meaning), None):
        return Verdict("discard", f"Not trained: the same code is running as {twin.commit[:7]}.")
    return None
