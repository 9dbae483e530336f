"""The long part of the probe: new subjects in turn, each for longer than an idle expert survives."""

from statistics import mean

from nightlab.learner.exam import papers_of, sit
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.memory import Memory
from nightlab.learner.probe.arms import Arm, Base, read_on
from nightlab.learner.probe.findings import MOST_FORGETTING, Sequence
from nightlab.learner.probe.material import Material
from nightlab.learner.store import Store

SURVIVALS = 1.1
UNDONE = 0.75


def run_sequence(base: Base, arm: Arm, order: list[str], most_recovery: int, spare: Store) -> Sequence:
    material, learner = base.material, base.copy(arm)
    state, papers = learner.state, papers_of(material.test, 2**30, 2**40)
    births, deaths, stages = state.births, state.deaths, {}

    def note(stage: str) -> None:
        stages[stage] = {name: score.loss for name, score in sit(learner, papers).items()}

    note("the base")
    memory = base.memory
    for subject in order:
        memory = _read_for_long(learner, material, subject, memory)
        note(subject)
    before, after = (mean(stages[stage][name] for name in material.old) for stage in ("the base", order[-1]))
    sequence = Sequence(
        arm=arm.name,
        stages=stages,
        forgetting=after - before,
        births=state.births - births,
        deaths=state.deaths - deaths,
        most_recovery=most_recovery,
    )
    if sequence.forgetting > MOST_FORGETTING:
        goal = after - UNDONE * sequence.forgetting
        sequence.recovery = _bytes_to_reach(goal, learner, material, most_recovery)
        stranger = Learner(first_state(state.recipe, "probe", base.seed), spare, base.device)
        for subject in order:
            _read_for_long(stranger, material, subject, Memory())
        sequence.recovery_from_nothing = _bytes_to_reach(goal, stranger, material, most_recovery)
    return sequence


def _read_for_long(learner: Learner, material: Material, subject: str, memory: Memory) -> Memory:
    reading, syllabus = read_on(learner, material, [subject], memory)
    end = learner.state.read + SURVIVALS * learner.state.recipe.survival
    while learner.state.read < end:
        reading.step()
    return syllabus.memory_after(reading.stream.positions)


def _bytes_to_reach(goal: float, learner: Learner, material: Material, most: int) -> int | None:
    """Reading everything mixed, and scored at steps of a factor of 1.5."""
    reading, _ = read_on(learner, material, list(material.train), Memory())
    papers = papers_of({name: material.test[name] for name in material.old}, 2**30, 2**40)
    while reading.stream.done < most:
        until = min(most, max(1.5 * reading.stream.done, most / 64))
        while reading.stream.done < until:
            reading.step()
        if mean(score.loss for score in sit(learner, papers).values()) <= goal:
            return reading.stream.done
    return None
