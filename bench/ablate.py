"""Takes each of train.py's additions to the published recipe away in turn, and measures what that costs."""

from typing import Annotated

import typer

from bench.common import ROOT, bpb, measure
from nightlab.agents.knobs import Value, write_knobs
from nightlab.errors import LabError, reporting_errors
from nightlab.referee.arena import open_arena
from nightlab.settings import load_settings

# Knobs to set, or source text to replace.
ABLATIONS: dict[str, dict[str, Value] | tuple[str, str]] = {
    "n-gram tables": {"ngram_rows": 0},
    "sparse updates": (
        "torch.stack(row_ids).unique(return_inverse=True)",
        "torch.arange(len(self.model.table), device=DEVICE), row_ids",
    ),
    "lookback": {"lookback": False},
    "sampled softmax": {"negatives": 0},
    "short rows": {"long_window": 512},
    "shrinking": {"shrink": 0.0},
    "unigram prior": ("(counts + 1) / (counts + 1).sum()).log())", "(counts * 0 + 1) / len(counts)).log())"),
    "hint gates": ("gates[..., i, None] *", "(1 + 0 * self.hint_gate[i]) *"),
    "attention gates": ("2 * linear(h, self.out_gate).sigmoid()[..., None] *", "(1 + 0 * self.out_gate[0, 0]).to(h) *"),
    "constant table rate": ("by_width * pace, k.table_beta2, 0.0015", "by_width * 5 * cooled, 0.95, 0.003"),
    "repeat as a rival": ("[targets, repeated, ", "[targets, targets, "),
    "plain attention": ("plain_attention, find_compiler()", "masked_attention, find_compiler()"),
    "cap by sigmoid": (
        "2 * SOFTCAP * (logits.float() * (2 / SOFTCAP)).sigmoid() - SOFTCAP",
        "SOFTCAP * (logits.float() / SOFTCAP).tanh()",
    ),
    "mallopt": ('"mallopt", None', '"no such function", None'),
    "n-gram wipe": ("model.table[model.ngram_span].zero_()", "pass"),
    "epoch limit": {"max_epochs": 1000.0},
}


def without(name: str, script: bytes, device: str) -> bytes:
    change = ABLATIONS[name]
    if isinstance(change, dict):
        return write_knobs(script, device, change)
    old, new = (text.encode() for text in change)
    if script.count(old) != 1:
        raise LabError(f"The ablation {name!r} no longer fits train.py.")
    return script.replace(old, new)


def ablate(
    names: Annotated[list[str] | None, typer.Argument()] = None, data: str | None = None, budget: float = 30
) -> None:
    """The last two ablations matter only on a corpus that a run reads more than once."""
    if unknown := set(names or []) - ABLATIONS.keys():
        raise LabError(f"There is no ablation {unknown.pop()!r}. Choose from: {', '.join(ABLATIONS)}.")
    arena = open_arena(load_settings(ROOT, data=data, budget=budget))
    script = (ROOT / "train.py").read_bytes()
    whole = bpb(measure("train.py", script, arena, budget, 1))
    for name in names or ABLATIONS:
        run = measure(f"no {name}", without(name, script, arena.device.kind), arena, budget, 1)
        print(f"{'':<24} costs {bpb(run) - whole:+.4f}")


if __name__ == "__main__":
    with reporting_errors():
        typer.run(ablate)
