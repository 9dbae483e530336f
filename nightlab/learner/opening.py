"""From a command's arguments to a learner on its device."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from nightlab.device import Device, find_device, take_turn
from nightlab.errors import LabError
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.recipe import PRESETS, Recipe, Shape
from nightlab.learner.store import Store, for_looking
from nightlab.settings import Settings
from nightlab.text import note

WORTH_THREADS = 2**19  # parameters of an expert; with fewer, waking a thread takes longer than one byte's product


def preset_named(name: str) -> Recipe:
    if name.lower() not in PRESETS:
        raise LabError(f"There is no preset {name!r}. Choose {' or '.join(PRESETS)}.")
    return PRESETS[name.lower()]


def seed_of(settings: Settings) -> int:
    return secrets.randbits(31) if settings.seed is None else settings.seed


@contextmanager
def turn_on(device: Device) -> Iterator[None]:
    turn = take_turn(device)
    try:
        yield
    except torch.OutOfMemoryError:
        raise LabError(f"{device} ran out of memory. Try --set chunk=1024, or --set resident=16.") from None
    finally:
        turn.release()


def open_or_make(store: Store, preset: str | None, changes: dict[str, object], device: str, seed: int) -> Learner:
    if store.manifest is None:
        name = (preset or "small").lower()
        return Learner(first_state(preset_named(name).changed(**changes), name, seed), store, torch.device(device))
    state = store.manifest.latest.state
    if preset and preset_named(preset) != PRESETS.get(state.preset):
        raise LabError(f"These weights are of the preset {state.preset}. For {preset}, give --weights a new folder.")
    recipe = state.recipe.changed(**changes)
    if fixed := [name for name in Shape.model_fields if getattr(recipe, name) != getattr(state.recipe, name)]:
        raise LabError(f"These weights have {fixed[0]}={getattr(state.recipe, fixed[0])}, which can't be changed.")
    return Learner.restore(store.manifest.latest, store, torch.device(device), recipe)


@contextmanager
def for_writing_text(weights: Path, settings: Settings, is_best: bool) -> Iterator[Learner]:
    with for_looking(weights, settings.cache) as store:
        assert store.manifest
        note(f"device: {(device := find_device(settings.device))}")
        snapshot = store.manifest.best if is_best else store.manifest.latest
        if snapshot.state.recipe.expert_parameters < WORTH_THREADS:
            torch.set_num_threads(1)
        yield Learner.restore(snapshot, store, torch.device(device.kind))
