"""A base model, and the arms that start from copies of it."""

import time
from dataclasses import dataclass, field
from statistics import mean

import numpy as np
import torch

from nightlab.learner.control import welcome_news
from nightlab.learner.exam import Score, papers_of, sit
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.memory import Memory
from nightlab.learner.passages import Passages
from nightlab.learner.probe.findings import Point, Result
from nightlab.learner.probe.material import Material
from nightlab.learner.reading import Reading
from nightlab.learner.recipe import Recipe
from nightlab.learner.store import Store
from nightlab.learner.stream import Stream
from nightlab.learner.syllabus import Syllabus

CURVE_BYTES = 2**11  # of each subject's test text, on the way
MANY_PASSES = 10**6


@dataclass(frozen=True)
class Arm:
    """What it leaves as None is as `read` has it."""

    name: str
    trunk: float | None = 1
    replay: float | None = 0
    rate: float | None = 1
    is_paging: bool = True
    has_all_old_text: bool = False
    is_dense: bool = False

    def recipe(self, base: Recipe, rate: float = 1) -> Recipe:
        changes = {"later_trunk": self.trunk, "replay": self.replay}
        changes["later_rate"] = rate * (base.later_rate if self.rate is None else self.rate)
        return base.changed(**{name: value for name, value in changes.items() if value is not None})


DEFAULT, IDLE, UNIFORM = Arm("default", None, None, None), Arm("no update", rate=0), Arm("uniform")
QUICK = (UNIFORM, Arm("trunk 0.1x", trunk=0.1), Arm("frozen trunk", trunk=0), Arm("replay 25%", replay=0.25))
FULL = (
    *QUICK,
    Arm("frozen working set", is_paging=False),
    Arm("replay 5%", replay=0.05),
    Arm("replay 5%, trunk 0.1x", trunk=0.1, replay=0.05),
    Arm("replay 25%, trunk 0.1x", trunk=0.1, replay=0.25),
    Arm("joint 50/50", replay=0.5, has_all_old_text=True),
    Arm("dense", is_dense=True),
)


def dense_like(recipe: Recipe, depth: float) -> Recipe:
    """As many blocks as a byte passes through on average. The last is a pool of one expert, used once."""
    one = dict.fromkeys(("founders", "resident", "top_k", "max_depth", "max_experts"), 1)
    return recipe.changed(
        **one, prelude=recipe.prelude + round(depth) - 1, expert_width=recipe.top_k * recipe.expert_width
    )


def read_on(learner: Learner, material: Material, subjects: list[str], memory: Memory) -> tuple[Reading, Syllabus]:
    """As `read` does it, and for as long as the caller takes steps."""
    texts, held_out = ({name: part[name] for name in subjects} for part in (material.train, material.dev))
    syllabus = Syllabus.of(texts, held_out, memory, learner.state.recipe.reservoir)
    return Reading(learner, syllabus, MANY_PASSES), syllabus


@dataclass
class Base:
    material: Material
    store: Store
    device: torch.device
    memory: Memory
    seed: int
    _before: dict[tuple[str, str], Score] = field(default_factory=dict)

    @classmethod
    def train(
        cls, recipe: Recipe, material: Material, size: int, seed: int, store: Store, device: torch.device
    ) -> "Base":
        reading, syllabus = read_on(
            Learner(first_state(recipe, "probe", seed), store, device), material, material.old, Memory()
        )
        while reading.stream.done < size:
            reading.step()
        reading.save()
        return cls(material, store, device, syllabus.memory_after(reading.stream.positions), seed)

    def copy(self, arm: Arm, rate: float = 1) -> Learner:
        manifest = self.store.manifest
        assert manifest
        self.store.sweep()  # what the last copy wrote
        learner = Learner.restore(
            manifest.latest, self.store, self.device, arm.recipe(manifest.latest.state.recipe, rate)
        )
        learner.state.job = None
        welcome_news(learner.state)
        return learner

    def run(self, arm: Arm, rate: float, subject: str, size: int) -> Result:
        """With the controllers, growth and pruning off."""
        material, learner = self.material, self.copy(arm, rate)
        old = {name: material.train[name] for name in material.old} if arm.has_all_old_text else self.memory.reservoir
        stream = Stream(learner.state, {subject: material.train[subject]}, old, 1, subject)
        stream.caution, updates = 1, [each.updates for each in learner.state.experts]
        parts = {"test": material.test, "dev": material.dev, "curve": material.test}
        before = {part: self._score(learner, part, texts, subject, is_base=True) for part, texts in parts.items()}
        learner.is_paging, curve, losses, seconds = arm.is_paging, [], [], 0.0
        for share in (1 / 8, 1 / 4, 1 / 2, 1):
            began = time.monotonic()
            while arm.rate != 0 and stream.done + stream.job.replayed < share * size:
                stretch = stream.take(learner.appetite)
                loss = learner.learn(stretch.symbols, stretch.subject, stretch.caution)
                losses += [loss] * (stretch.subject == subject)
            seconds += time.monotonic() - began
            if share < 1:
                curve.append(_point(before["curve"], self._score(learner, "curve", material.test, subject), subject))
        test, dev = (self._score(learner, part, parts[part], subject) for part in ("test", "dev"))
        return Result(
            **vars(_point(before["test"], test, subject)),
            arm=arm.name,
            rate=rate,
            seed=self.seed,
            worst=max(test[name].loss - before["test"][name].loss for name in material.old),
            dev=_point(before["dev"], dev, subject),
            curve=curve,
            stream_loss=mean(losses or [test[subject].loss]),
            experts_touched=sum(each.updates > was for each, was in zip(learner.state.experts, updates, strict=True)),
            seconds=seconds,
            rises=[
                _by_passage(test[name].nats - before["test"][name].nats, material.test[name]) for name in material.old
            ],
        )

    def _score(
        self, learner: Learner, part: str, texts: dict[str, Passages], subject: str, is_base: bool = False
    ) -> dict[str, Score]:
        names = [*self.material.old, subject]
        wanted = {name: texts[name] for name in names if not (is_base and (part, name) in self._before)}
        was_paging, learner.is_paging = learner.is_paging, True
        scores = sit(learner, papers_of(wanted, CURVE_BYTES if part == "curve" else 2**30, 2**40))
        learner.is_paging = was_paging
        if not is_base:
            return scores
        self._before |= {(part, name): score for name, score in scores.items()}
        return {name: self._before[part, name] for name in names}


def _point(before: dict[str, Score], after: dict[str, Score], subject: str) -> Point:
    rises = {name: after[name].loss - before[name].loss for name in before}
    return Point(gain=-rises.pop(subject), forgetting=mean(rises.values()))


def _by_passage(rises: np.ndarray, text: Passages) -> list[float]:
    return [float(each.mean()) for each in np.split(rises, text.ends[:-1] - 1)]
