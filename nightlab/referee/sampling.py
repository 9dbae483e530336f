"""Text from a checkpoint, whose train.py is run in the sandbox to build the model again."""

import codecs
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from nightlab.corpus.store import Corpus
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.device import find_device
from nightlab.errors import LabError
from nightlab.referee.arena import make_arena
from nightlab.referee.checkpoint import Card
from nightlab.referee.launching import launch
from nightlab.referee.outcome import Foul
from nightlab.referee.sandbox.probe import PROTECTIONS
from nightlab.settings import Settings
from nightlab.text import last_lines, note


def sample(folder: Path, card: Card, settings: Settings, prompt: str, count: int, temperature: float) -> Iterator[str]:
    """Ends early where the model ends its document."""
    tokenizer, decoder = BytePairTokenizer.load(folder), codecs.getincrementaldecoder("utf-8")("replace")
    settings = settings.model_copy(update={"context": card.context, "budget": card.budget})
    arena = make_arena(settings, find_device(card.device), Corpus("", folder, "", public=folder))
    # A cache of its own, since this script holds trained weights from its first line.
    arena = replace(arena, compiled=arena.compiled.with_name(arena.compiled.name + "-sampling"))
    if len(arena.protections) < len(PROTECTIONS):
        note(arena.describe_sandbox())
    tokens = tokenizer.encode(prompt, prepend=tokenizer.get_bos_token_id())[-card.context :]
    with launch((folder / "train.py").read_bytes(), arena, TORCHDYNAMO_DISABLE="1") as run:
        try:
            run.channel.deadline = time.monotonic() + settings.startup_limit
            run.channel.send(
                "sample", np.array(tokens), rules=asdict(arena.rules()), count=count, temperature=temperature
            )
            while (message := run.channel.receive()).kind == "token":
                if (token := int(message.number("token"))) >= tokenizer.get_bos_token_id():
                    return
                yield decoder.decode(tokenizer.enc.decode_single_token_bytes(token))
                run.channel.deadline = time.monotonic() + settings.startup_limit
            problem = message.fields.get("reason")
        except (EOFError, TimeoutError, Foul):
            run.process.end()
            problem = f"Its train.py ended or hung first:\n{last_lines(run.process.log.text(), 15)}"
    if problem:
        raise LabError(f"The model in {folder} can't be built again. {problem}")
