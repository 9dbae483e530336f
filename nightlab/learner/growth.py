"""The birth and death of experts. Both go by when an expert was last requested, and never by its gate."""

import shutil

import numpy as np
import torch

from nightlab.learner.learner import Learner
from nightlab.learner.state import Expert, State

PARENTS = 4
BIRTH_GATE = 0.001
ROUTER_NOISE = 0.1  # as a share of the row's own size
DYING_AFTER = 0.65  # of the survival period
YOUTH = 4  # survival periods
MOST_DYING, LEAST_EARNING, WIDEST_GAP, FULLEST_DEVICE = 0.35, 0.35, 0.4, 0.95
SPARE_COPIES = 3  # of the pool that the disk must have room for: the latest, the best, and the next


def conditions(state: State, has_room: bool = True) -> dict[str, bool]:
    """All five must hold for a birth."""
    recipe, now, gap = state.recipe, state.read, state.control.gap

    def is_dying(expert: Expert) -> bool:
        return now - expert.requested > DYING_AFTER * recipe.survival

    young = [each for each in state.experts if each.born and 1 <= (now - each.born) / recipe.survival < YOUTH]
    return {
        "room": has_room and len(state.experts) < recipe.max_experts,
        "used": sum(map(is_dying, state.experts)) < MOST_DYING * len(state.experts),
        "earning": sum(not is_dying(each) for each in young) >= LEAST_EARNING * len(young),
        "fits": sum(each.is_on_trial(now, recipe) for each in state.experts) < recipe.max_on_trial,
        "honest": gap is not None and abs(gap) <= WIDEST_GAP,
    }


def tend(learner: Learner, wanted: set[int]) -> None:
    """Prunes, and then grows. `wanted` are the experts that held-out text asks for: unread is not unwanted."""
    state, recipe = learner.state, learner.state.recipe
    for expert in sorted(state.experts, key=lambda each: each.requested):
        is_idle = state.read - expert.requested > recipe.survival and expert.id not in state.working_set
        if is_idle and expert.id not in wanted and len(state.experts) > recipe.resident:
            learner.pool.remove(expert.id)
    if all(conditions(state, _has_room(learner)).values()):
        give_birth(learner)


def give_birth(learner: Learner) -> None:
    """A newborn takes whole hidden units from several parents, which are drawn by demand."""
    state, pool = learner.state, learner.pool
    dice = np.random.default_rng([state.seed, state.next_id])
    ids, units = list(pool.row_of), state.recipe.expert_width
    demand = np.array([sum(each.demand.get(id, 0) for each in state.subjects.values()) + 1e-9 for id in ids])
    parents = dice.choice(ids, min(PARENTS, len(ids)), replace=False, p=demand / demand.sum()).tolist()
    gifts, weights, router = np.array_split(dice.permutation(units), len(parents)), [], 0 * pool.routers[0].detach()
    for parent, gift in zip(parents, gifts, strict=True):
        weights.append(pool.fetch(parent)[0][:, gift].cpu())
        router += len(gift) / units * pool.routers[pool.row_of[parent]].detach()
    router += ROUTER_NOISE * router[:-1].std() * router.new_tensor(dice.standard_normal(len(router)))
    router[-1] = BIRTH_GATE
    pool.add(torch.cat(weights, 1), router)


def _has_room(learner: Learner) -> bool:
    free, total = torch.cuda.mem_get_info() if learner.device.type == "cuda" else (1, 1)
    pool_bytes = len(learner.state.experts) * learner.pool.slots.experts[0].nbytes
    return (
        1 - free / total < FULLEST_DEVICE and shutil.disk_usage(learner.store.folder).free > SPARE_COPIES * pool_bytes
    )
