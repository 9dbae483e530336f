"""Edits as JSON. A server that enforces the schema lets a small model name only lines that exist."""

from collections import Counter
from textwrap import dedent
from typing import Any

from pydantic import BaseModel, ValidationError

HOW = """\
You have no tools. Answer in JSON. In each of `edits`, `line` is one line of train.py, and `new` is the Python code
that takes its place. Put your `Change:` line in `change`, and any memo in `memo`."""


class Edit(BaseModel):
    line: str
    new: str


class Answer(BaseModel):
    edits: list[Edit]
    change: str = ""
    memo: str = ""


def response_format(script: bytes) -> dict[str, Any]:
    counts = Counter(line.strip() for line in script.decode(errors="replace").split("\n"))
    text = {"type": "string"}
    edit = _object(line=text | {"enum": [line for line, count in counts.items() if line and count == 1]}, new=text)
    answer = _object(edits={"type": "array", "items": edit, "minItems": 1, "maxItems": 20}, change=text, memo=text)
    return {"type": "json_schema", "json_schema": {"name": "edit", "strict": True, "schema": answer}}


def _object(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def as_blocks(reply: str) -> str:
    """Any other reply is left as it is: a server may ignore the schema."""
    try:
        answer = Answer.model_validate_json(reply)
    except ValidationError:
        return reply
    blocks = [f"<<<<<<< SEARCH\n{edit.line}\n=======\n{dedent(edit.new)}\n>>>>>>> REPLACE" for edit in answer.edits]
    change = answer.change.removeprefix("Change:")
    return "\n".join([*blocks, f"Change: {' '.join(change.split())}", f"Memo: {' '.join(answer.memo.split())}"])
