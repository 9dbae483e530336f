"""Edits as JSON, which a server can enforce on a model too small to keep to the form of a block."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError

HOW = """\
You have no tools. Answer in JSON. In each of `edits`, `search` is whole lines copied exactly from train.py,
and `replace` is the lines that take their place. Put your `Change:` line in `change`, and any memo in `memo`."""


class Edit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    search: str
    replace: str


class Answer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    edits: list[Edit] = Field(min_length=1, max_length=20)
    change: str
    memo: str


RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "edit", "strict": True, "schema": Answer.model_json_schema()},
}


def as_blocks(reply: str) -> str:
    """Any other reply is left as it is: a server may ignore the schema."""
    try:
        answer = Answer.model_validate_json(reply)
    except ValidationError:
        return reply
    blocks = [f"<<<<<<< SEARCH\n{edit.search}\n=======\n{edit.replace}\n>>>>>>> REPLACE" for edit in answer.edits]
    change = answer.change.removeprefix("Change:")
    return "\n".join([*blocks, f"Change: {' '.join(change.split())}", f"Memo: {' '.join(answer.memo.split())}"])
