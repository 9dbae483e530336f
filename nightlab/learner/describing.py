"""A learner and its reads, in words."""

import math
from pathlib import Path
from typing import Any

import safetensors
from safetensors import SafetensorError

from nightlab.errors import LabError
from nightlab.learner.state import Outcome
from nightlab.learner.store import Store
from nightlab.text import one_line

SHOWN_EXPERTS, SHOWN_READS, NAME_WIDTH = 40, 10, 30


def sized(count: float) -> str:
    power = min(4, int(math.log10(max(count, 1)) // 3))
    return f"{count / 1000**power:.{1 if power else 0}f} {('bytes', 'KB', 'MB', 'GB', 'TB')[power]}"


def table(header: list[str], rows: list[list[str]]) -> list[str]:
    """The first column to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in (header, *rows)
    ]


def describe_outcome(outcome: Outcome, weights: Path) -> str:
    roles = {(True, False): "given", (False, True): "known", (True, True): "both"}
    rows = [
        [
            one_line(each.subject, NAME_WIDTH),
            roles[each.is_given, each.is_known],
            *(f"{each.before:.3f}", f"{each.after:.3f}", f"{each.after - each.before:+.3f}", f"{each.error:.3f}"),
        ]
        for each in outcome.subjects
    ]
    replayed = f" and replayed {sized(outcome.replayed)}" if outcome.replayed else ""
    absent = "not measured" if outcome.unmeasured else "none: it knew nothing"
    lines = [
        f"Read {sized(outcome.bytes)}{replayed} in {outcome.seconds:.0f} s. Held-out loss, in nats a byte:",
        *table(["subject", "text", "before", "after", "change", "error"], rows),
        f"gain:        {outcome.gain:.4f}",
        "forgetting:  " + (absent if outcome.forgetting is None else f"{outcome.forgetting:.4f}"),
        f"These got worse: {', '.join(outcome.worse)}." if outcome.worse else "None of these got worse.",
        *[f"Not measured, since their text is gone: {', '.join(outcome.unmeasured)}."] * bool(outcome.unmeasured),
    ]
    if not outcome.is_saved:
        return "\n".join([*lines, "Nothing was saved. To keep what it learns, add --save."])
    return "\n".join([*lines, f"Saved in {weights}." + ("" if outcome.is_finished else " The same command reads on.")])


def facts_of(store: Store, weights: Path) -> dict[str, Any]:
    manifest = store.manifest
    assert manifest
    latest, state, recipe = manifest.latest, manifest.latest.state, manifest.latest.state.recipe
    try:
        core = sum(math.prod(each["shape"]) for _, each in safetensors.deserialize(store.read(latest.core)))
    except SafetensorError as error:
        raise LabError(f"The learner's {latest.core} is damaged: {error}") from None
    trunk = core + len(state.experts) * (recipe.width + 1)
    experts = [
        {
            "id": each.id,
            "born": each.born,
            "updates": each.updates,
            "idle": state.read - each.requested,
            "share": each.share * len(state.working_set),
            "on_trial": each.is_on_trial(state.read, recipe),
        }
        for each in state.experts
    ]
    return {
        "version": manifest.version,
        "preset": state.preset,
        "parameters": trunk + len(experts) * recipe.expert_parameters,
        "resident_parameters": trunk + min(len(experts), recipe.resident) * recipe.expert_parameters,
        "disk_bytes": sum(store.size(name) for name in manifest.files),
        "text_file": str(weights / manifest.text) if manifest.text and store.has(manifest.text) else None,
        "bytes_read": state.read,
        **state.model_dump(include={"updates", "context", "pace", "depth", "recipe"}),
        "births": state.births,
        "deaths": state.deaths,
        "loss": latest.loss,
        "best_loss": manifest.best.loss,
        "subjects": {name: subject.read for name, subject in state.subjects.items()},
        "experts": experts,
        **manifest.model_dump(include={"reads", "checks"}),
    }


def describe_learner(facts: dict[str, Any]) -> str:
    experts, subjects = sorted(facts["experts"], key=lambda each: -each["share"]), facts["subjects"]
    lines = [
        f"preset:      {one_line(facts['preset'])}",
        f"parameters:  {facts['parameters']:,}, of which {facts['resident_parameters']:,} on the device",
        f"disk:        {sized(facts['disk_bytes'])}",
        f"read:        {sized(facts['bytes_read'])} in {facts['updates']:,} updates",
        f"subjects:    {one_line(', '.join(f'{name} ({sized(read)})' for name, read in subjects.items()), 1000)}",
        f"held-out:    {facts['loss'] or math.nan:.3f} nats a byte, and {facts['best_loss'] or math.nan:.3f} at best",
        f"now:         context {facts['context']}, mean depth {facts['depth']:.1f}, {facts['pace']:.0%} of its rate",
        f"experts:     {len(experts)}, after {facts['births']} births and {facts['deaths']} deaths",
        *([f"your text:   {facts['text_file']} quotes what it has read"] if facts["text_file"] else []),
        "",
    ]
    rows = [
        [
            f"{each['id']}{' (on trial)' * each['on_trial']}",
            f"{each['share']:.0%}",
            f"{each['updates']:,}",
            sized(each["born"]),
            sized(each["idle"]),
        ]
        for each in experts[:SHOWN_EXPERTS]
    ]
    lines += table(["expert", "in use", "updates", "born at", "idle for"], rows)
    lines += [f"and {len(experts) - SHOWN_EXPERTS} more, which --json lists"] * (len(experts) > SHOWN_EXPERTS)
    rows = [
        [
            one_line(each["date"]),
            sized(each["bytes"]),
            f"{each['gain']:.3f}",
            "" if each["forgetting"] is None else f"{each['forgetting']:.3f}",
            one_line(", ".join(row["subject"] for row in each["subjects"] if row["is_given"]), NAME_WIDTH),
        ]
        for each in facts["reads"][-SHOWN_READS:]
    ]
    return "\n".join([*lines, "", *table(["read on", "bytes", "gain", "forgetting", "subjects"], rows)])
