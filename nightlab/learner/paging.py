"""Which experts should be on the device, going by the demand of text that has already been read."""

from nightlab.learner.recipe import Recipe
from nightlab.learner.state import Demand, State

SHARE_MEMORY = 1000  # working sets
NEWBORN_FAVOUR = 4


def reselect(members: dict[int, int], demand: Demand, size: int, now: int, recipe: Recipe) -> dict[int, int]:
    """Members come with the time of their arrival. A candidate must beat one that has dwelt, by the margin."""
    members = dict(members)
    candidates = sorted(demand.keys() - members.keys(), key=lambda each: (-demand[each], each))
    settled = [each for each, arrival in members.items() if now - arrival >= recipe.dwell]
    settled.sort(key=lambda each: (-demand.get(each, 0), each))
    for candidate in candidates:
        if len(members) >= size:
            if not settled or demand[candidate] <= (1 + recipe.margin) * demand.get(settled[-1], 0):
                break
            del members[settled.pop()]
        members[candidate] = now
    return members


def merit_slots(recipe: Recipe, experts: int) -> int:
    """One slot is kept for trials, since an expert that is never on the device can't earn any demand."""
    return min(experts, recipe.resident - (experts > recipe.resident > recipe.top_k))


def choose_for_training(state: State, demand: Demand) -> list[int]:
    """Updates the working set, the trial slot and the experts' clocks."""
    recipe, now, size = state.recipe, state.read, merit_slots(state.recipe, len(state.experts))
    ranked = sorted(state.working_set, key=lambda each: (-demand.get(each, 0), each))
    members = {each: state.working_set[each] for each in ranked[:size]}
    everyone = {expert.id: demand.get(expert.id, 0) for expert in state.experts}
    members = state.working_set = reselect(members, everyone, size, now, recipe)
    waiting = {expert.id: expert for expert in state.experts if expert.id not in members}
    if not waiting or size == recipe.resident:
        state.trial = None
    elif state.trial is None or state.trial[0] not in waiting or now - state.trial[1] >= recipe.dwell:
        overdue = max(
            waiting.values(),
            key=lambda each: (now - each.seen) * (NEWBORN_FAVOUR if each.is_on_trial(now, recipe) else 1),
        )
        state.trial = overdue.id, now
    if state.trial:
        waiting[state.trial[0]].seen = now
    for expert in state.experts:
        is_member = expert.id in members
        expert.share += (is_member / size - expert.share) / min(state.updates + 1, SHARE_MEMORY)
        if is_member:
            expert.requested = expert.seen = now
    return on_device(state)


def on_device(state: State) -> list[int]:
    return [*state.working_set, *(state.trial[:1] if state.trial else ())][: state.recipe.resident]
