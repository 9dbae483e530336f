"""Which bases, arms and sequences a probe runs."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch

from nightlab.device import find_device
from nightlab.learner.mixture.build import build_mixture
from nightlab.learner.opening import preset_named, seed_of, turn_on
from nightlab.learner.passages import Passages
from nightlab.learner.probe import arms
from nightlab.learner.probe.arms import DEFAULT, IDLE, UNIFORM, Arm, Base, dense_like
from nightlab.learner.probe.findings import Findings, Result, Sequence, Trial
from nightlab.learner.probe.material import Material
from nightlab.learner.probe.sequence import run_sequence
from nightlab.learner.recipe import Recipe, parse_changes
from nightlab.learner.store import Store, scratch_in
from nightlab.learner.subjects import gather
from nightlab.settings import Settings
from nightlab.text import note

RATES = (0.1, 0.3, 1, 3)
ARM_BYTES = {"small": 2**17, "full": 2**19}


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    is_full: bool
    seeds: int
    base_bytes: int
    arm_bytes: int

    @classmethod
    def of(
        cls, preset: str, changes: list[str], is_full: bool, seeds: int | None, base: int | None, arm: int | None
    ) -> "Plan":
        recipe, arm = preset_named(preset).changed(**parse_changes(changes)), arm or ARM_BYTES[preset.lower()]
        return cls(recipe, is_full, seeds or (3 if is_full else 1), base or arm * (48 if is_full else 16), arm)

    @property
    def arms(self) -> list[tuple[Arm, float]]:
        grid = product(arms.FULL, RATES) if self.is_full else [(UNIFORM, 0.1), *product(arms.QUICK, [1])]
        return [(IDLE, 1), *grid, (DEFAULT, 1)]


def run_probe(plan: Plan, paths: list[Path], new: list[str], settings: Settings) -> Findings:
    note(f"device: {(device := find_device(settings.device))}")
    results, sequences = defaultdict[str, list[Result]](list), list[Sequence]()
    with scratch_in(settings.cache) as scratch, turn_on(device):
        names = list(dict.fromkeys(name.lower() for name in new))
        material = Material.of(_texts(paths, settings), names, plan.is_full, plan.arm_bytes)
        note(f"data: {', '.join(material.old)}; then {', '.join(material.new)}")
        first = seed_of(settings)
        for seed in range(first, first + plan.seeds):

            def train(recipe: Recipe, name: str, seed: int = seed) -> Base:
                note(f"Training the {name} of seed {seed}.")
                store = Store(scratch / f"{name} {seed}")
                return Base.train(recipe, material, plan.base_bytes, seed, store, torch.device(device.kind))

            base = dense = train(plan.recipe, "base")
            if plan.is_full:
                dense = train(dense_like(plan.recipe, base.copy(IDLE).state.depth), "dense base")
            for subject, (arm, rate) in product(material.new, plan.arms):
                results[subject].append(
                    each := (dense if arm.is_dense else base).run(arm, rate, subject, plan.arm_bytes)
                )
                note(f"{subject}, {arm.name} at rate {rate:g}: gain {each.gain:.3f}, forgetting {each.forgetting:+.3f}")
            if plan.is_full and seed == first:
                sequences = list(_sequences(base, plan, scratch))
    return Findings(
        is_full=plan.is_full,
        old=material.old,
        base_bytes=plan.base_bytes,
        arm_bytes=plan.arm_bytes,
        trials=[Trial(subject=subject, results=each) for subject, each in results.items()],
        sequences=sequences,
    )


def _sequences(base: Base, plan: Plan, scratch: Path) -> Iterator[Sequence]:
    new = base.material.new
    for index, (arm, order) in enumerate([(DEFAULT, new), (DEFAULT, new[::-1]), (UNIFORM, new)]):
        note(f"Reading {' and then '.join(order)} at length, as the {arm.name} arm.")
        yield run_sequence(base, arm, order, plan.base_bytes, Store(scratch / f"stranger {index}"))


def _texts(paths: list[Path], settings: Settings) -> dict[str, Passages]:
    """One folder of loose files would be one subject, which is no use here: then each file is a subject."""
    column = settings.text_column or "text"
    if not paths:
        with tempfile.TemporaryDirectory() as folder:  # not in the cache, where no text is looked for
            build_mixture(Path(folder), megabytes=1)
            return gather([Path(folder)], settings.cache)
    texts = gather(paths, settings.cache, column)
    if len(texts) == len(paths) == 1 and paths[0].is_dir():
        return gather(paths, settings.cache, column, is_each_file_a_subject=True)
    return texts
