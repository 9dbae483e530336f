import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from learners import CPU, sums, symbols, teach, tiny, words
from torch.utils.flop_counter import FlopCounterMode

from nightlab.learner import attention, growth, slots
from nightlab.learner.attention import Window
from nightlab.learner.control import back_off, far_gain, lengthen, steer
from nightlab.learner.exam import Score, sit
from nightlab.learner.learner import Learner, first_state
from nightlab.learner.network import Network
from nightlab.learner.paging import choose_for_training, on_device, reselect
from nightlab.learner.passages import START
from nightlab.learner.reader import Reader
from nightlab.learner.recipe import PRESETS
from nightlab.learner.state import Expert, Manifest
from nightlab.learner.writing import write

SMALL = PRESETS["small"]
TEXT = symbols(words(300, 5) + sums(300, 5))


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """With halting that differs from byte to byte."""
    learner = teach(tiny(tmp_path_factory.mktemp("taught"), dwell=0), 60)
    learner.network.halting.data.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
    return learner


def logits_in(learner, text, cuts=()):
    learner.pool.arrange(on_device(learner.state))
    window, pieces = Window(), torch.from_numpy(text)[None].tensor_split(list(cuts), 1)
    with torch.no_grad():
        return torch.cat([learner.network.logits(learner.network(each, window, learner.pool, 3)) for each in pieces])


def test_full_has_540_million_parameters_and_a_fifth_of_them_resident():
    full = PRESETS["full"]
    with torch.device("meta"):
        core = sum(each.numel() for each in Network(full).parameters())
    assert core == pytest.approx(8.27e6, rel=0.01)
    assert round((core + full.founders * full.expert_parameters) / 1e6) == 540
    assert round((core + full.resident * full.expert_parameters) / 1e6) == 109
    assert full.training_flops(depth=15, seen=0) == pytest.approx(2.4e9, rel=0.03)


@pytest.mark.parametrize(("rows", "group"), [(1, 2**20), (70, 2**20), (70, 16 * 40)])
def test_grouped_experts_agree_with_the_definition_in_values_and_gradients(monkeypatch, rows, group):
    monkeypatch.setitem(slots.GROUP_ELEMENTS, "cpu", group)
    torch.manual_seed(0)
    device = slots.Slots(SMALL.changed(width=16, expert_width=16, resident=5), CPU, torch.float32)
    matrices = device.working.normal_(std=0.3).clone().requires_grad_()
    device.gradients.fill_(math.nan)
    states, weights = torch.randn(rows, 16, requires_grad=True), torch.rand(rows, 2, requires_grad=True)
    chosen, upstream = torch.tensor([0, 1, 3, 4])[torch.rand(rows, 4).topk(2).indices], torch.randn(rows, 16)
    w1, w3, w2 = matrices[chosen].unbind(2)
    hidden = F.silu(torch.einsum("nkhd,nd->nkh", w1, states)) * torch.einsum("nkhd,nd->nkh", w3, states)
    wanted = torch.einsum("nkh,nkhd,nk->nd", hidden, w2, weights)
    *to_inputs, to_matrices = torch.autograd.grad(wanted, (states, weights, matrices), upstream)
    for _ in range(2):  # as at two depths
        mixed = device.mix(states, chosen, weights)
        torch.testing.assert_close(
            [mixed, *torch.autograd.grad(mixed, (states, weights), upstream)], [wanted, *to_inputs]
        )
    used = sorted(device.touched)
    assert used == chosen.unique().tolist()
    torch.testing.assert_close(device.gradients[used], 2 * to_matrices[used], atol=1e-4, rtol=1e-4)


@given(st.sets(st.integers(1, 149), max_size=5), st.integers(0, 149))
def test_chunked_and_whole_reads_agree(taught, cuts, start):
    text = TEXT[220:370].copy()
    text[start] = START
    torch.testing.assert_close(logits_in(taught, text, sorted(cuts)), logits_in(taught, text), atol=1e-4, rtol=0)


def test_attention_in_blocks_agrees_with_torchs_kernel(taught, monkeypatch):
    whole = logits_in(taught, TEXT[:200], [50])
    monkeypatch.setattr(attention, "QUERY_BLOCK", 32)
    torch.testing.assert_close(logits_in(taught, TEXT[:200], [50]), whole, atol=1e-4, rtol=0)
    fused = F.scaled_dot_product_attention
    monkeypatch.setattr(attention, "_in_blocks", lambda q, k, v, sight: fused(q, k, v, attn_mask=sight.mask))
    torch.testing.assert_close(logits_in(taught, TEXT[:200], [50]), whole, atol=1e-4, rtol=0)


def test_a_file_sees_nothing_of_the_one_before(taught):
    second = np.concatenate([[START], TEXT[:40]])
    joined = logits_in(taught, np.concatenate([TEXT[400:450], second]))
    torch.testing.assert_close(joined[50:], logits_in(taught, second), atol=1e-4, rtol=0)


@given(st.integers(1, 590))
def test_no_prediction_depends_on_a_later_byte_even_through_paging(taught, cut):
    other = np.concatenate([TEXT[:cut], (TEXT[cut:] + 77) % 256])
    loads = taught.pool.loads.total()
    one, two = (torch.cat(list(Reader(taught).logits(text))) for text in (TEXT, other))
    torch.testing.assert_close(one[:cut], two[:cut], atol=1e-4, rtol=0)
    assert (one[cut] - two[cut]).abs().max() > 0.01
    assert taught.pool.loads.total() > loads


def test_training_pages_by_earlier_text_alone(tmp_path):
    chosen = []
    for name, text in {"one": words(257, 9), "other": sums(257, 9)}.items():
        learner = teach(tiny(tmp_path / name, dwell=0), 20)
        learner.learn(symbols(text), "words")
        chosen.append(set(learner.pool.slot_of))
    assert chosen[0] == chosen[1]


def test_bytes_that_halt_cost_less(tmp_path):
    def cost(**changes):
        learner = tiny(tmp_path, **changes)
        learner.network.halting.data.normal_(generator=torch.Generator().manual_seed(0))
        with FlopCounterMode(display=False) as counter:
            _, visits = Reader(learner).predict(torch.from_numpy(TEXT[None, :256]), Window())
        return counter.get_total_flops(), [len(each.routed) for each in visits]

    (least, running), (most, all_running) = cost(prelude=0), cost(prelude=0, halt_at=1)
    assert all_running == [256] * 3
    assert 256 == running[0] > running[1] > running[2] > 0
    assert least / most == pytest.approx(sum(running) / sum(all_running), abs=0.12)


def test_the_objective_is_pondernets(tmp_path):
    learner = teach(tiny(tmp_path, halt_at=1, halt_weight=0.5), 10)
    network, inputs, targets = learner.network, torch.from_numpy(TEXT[None, :32]), torch.from_numpy(TEXT[None, 1:33])
    visits = network(inputs, Window(), learner.pool, 3)
    stop, prior = torch.stack([each.halt for each in visits]).sigmoid(), 0.4
    nats = torch.stack([F.cross_entropy(network.head(each.states), targets[0], reduction="none") for each in visits])
    going = torch.cat([torch.ones(1, 32), (1 - stop).cumprod(0)])
    ends = torch.cat([going[:3] * stop, going[3:]])  # at each depth, and never
    priors = torch.tensor([prior * (1 - prior) ** depth for depth in range(3)] + [(1 - prior) ** 3])[:, None]
    wanted = (ends * nats[[0, 1, 2, 2]]).sum() + 0.5 * (ends * (ends / priors).log()).sum()
    torch.testing.assert_close(network.losses(visits, targets), (wanted, nats[2].sum().detach()))


def test_it_learns_and_a_window_longer_than_a_chunk_takes_several_updates(tmp_path):
    learner = teach(tiny(tmp_path, dtype=None, chunk=64, context_start=150, context_end=150, depth_cap=1), 30)
    assert learner.state.updates == 90
    assert Score.of(learner, symbols(sums(600, 3))).loss < 2


def test_an_update_is_adamws_with_a_step_count_for_each_expert(tmp_path):
    learner = teach(tiny(tmp_path), 9)
    pool, id = learner.pool, next(iter(learner.pool.slot_of))
    slot, before, steps = pool.slot_of[id], pool.fetch(id).clone(), pool.record(id).updates
    others = {other: pool.fetch(other).clone() for other in pool.row_of if other != id}
    for parameter in (*learner.network.parameters(), pool.routers):
        parameter.grad = None if parameter is learner.network.ngrams else torch.zeros_like(parameter)
    gradient = pool.slots.gradients[slot].normal_().clone()
    pool.slots.touched.add(slot)
    learner.optimiser.step(0.01, 0)
    weights = before[0].clone().requires_grad_()
    reference = torch.optim.AdamW([weights], 0.01, (0.9, 0.95), weight_decay=0.1)
    reference.state[weights] = {"step": torch.tensor(float(steps)), "exp_avg": before[1], "exp_avg_sq": before[2]}
    weights.grad = gradient / gradient.norm()
    reference.step()
    torch.testing.assert_close(pool.fetch(id), torch.stack([weights, before[1], before[2]]))
    assert all(torch.equal(pool.fetch(other), was) for other, was in others.items())


def test_the_trunk_goes_at_its_own_rate(tmp_path):
    moves = []
    for caution in (0, 1):
        learner = teach(tiny(tmp_path / str(caution), later_trunk=0.1, later_rate=1), 10)
        head, experts = learner.network.head.weight.clone(), [learner.pool.fetch(id)[0].clone() for id in range(8)]
        learner.learn(TEXT[:257], "words", caution)
        moved = sum((learner.pool.fetch(id)[0] - was).norm() for id, was in enumerate(experts))
        moves.append(torch.stack([(learner.network.head.weight - head).norm(), moved]).detach())
    assert (moves[1] / moves[0]).tolist() == pytest.approx([0.1, 1], rel=1e-3)


def test_the_size_of_the_ram_cache_changes_nothing(tmp_path):
    """Weights and moments come back from the disk whole, whichever slot they get."""
    on_disk, in_ram = (teach(tiny(tmp_path / str(size), cached=size), 40) for size in (0, 8))
    assert on_disk.pool.loads["disk"] > 30 > in_ram.pool.loads["disk"] == 8
    assert all(torch.equal(on_disk.pool.fetch(id), in_ram.pool.fetch(id)) for id in range(8))
    assert len(list((tmp_path / "0/experts").iterdir())) <= 8


@given(st.lists(st.lists(st.integers(0, 7), min_size=2, max_size=4, unique=True), min_size=1, max_size=8))
def test_loads_equal_the_change_in_membership(taught, sets):
    pool = taught.pool
    experts = [pool.fetch(id).clone() for id in range(8)]
    for ids in sets:
        before, loads = dict(pool.slot_of), pool.loads.total()
        pool.arrange(ids)
        assert pool.loads.total() - loads == len(set(ids) - before.keys())
        assert all(pool.slot_of[id] == slot for id, slot in before.items() if id in ids)
        assert all(torch.equal(pool.slots.working[pool.slot_of[id]], experts[id][0]) for id in ids)
    assert all(torch.equal(pool.fetch(id), experts[id]) for id in range(8))


@pytest.mark.parametrize(("demand", "now", "wanted"), [(1.09, 5000, [0, 1]), (1.11, 5000, [0, 2]), (1.5, 1500, [0, 1])])
def test_a_candidate_needs_the_margin_and_a_resident_that_has_dwelt(demand, now, wanted):
    assert sorted(reselect({0: 0, 1: 1000}, {0: 2, 1: 1, 2: demand}, 2, now, SMALL)) == wanted


def test_the_trial_slot_visits_everyone_and_is_no_request():
    state, visitors = first_state(SMALL, "small", 0), set()
    for _ in range(9):
        state.read += SMALL.dwell
        visitors |= set(choose_for_training(state, dict.fromkeys(range(7), 1)))
    assert visitors == set(range(16))
    assert [each.id for each in state.experts if each.requested] == list(range(7))


def test_scoring_and_writing_leave_no_trace(tmp_path):
    plain, examined = teach(tiny(tmp_path / "a"), 10), teach(tiny(tmp_path / "b"), 10)
    Score.of(examined, TEXT)
    next(write(examined, b"12 + ", 1, True, 0))
    assert teach(plain, 5, seed=1).state.loss == teach(examined, 5, seed=1).state.loss


@pytest.mark.parametrize("changes", [{}, {"depth_cap": 1}])
def test_a_restored_learner_has_the_same_next_losses(tmp_path, changes):
    learner = teach(tiny(tmp_path, dtype=None, **changes), 15)
    growth.give_birth(learner)
    snapshot = learner.snapshot()
    learner.store.commit(manifest := Manifest(latest=snapshot, best=snapshot))
    restored = Learner.restore(Manifest.model_validate_json(manifest.model_dump_json()).latest, learner.store, CPU)
    for start in range(0, 300, 50):
        assert learner.learn(TEXT[start:][:257], "sums") == restored.learn(TEXT[start:][:257], "sums")


def test_a_newborn_has_whole_units_of_four_parents_and_hardly_moves_the_loss(tmp_path):
    learner, text = teach(tiny(tmp_path, founders=6, resident=7), 60), symbols(words(1000, 4) + sums(1000, 4))
    before = Score.of(learner, text)
    growth.give_birth(learner)
    newborn, after = learner.pool.fetch(6), Score.of(learner, text)
    units = [learner.pool.fetch(id)[0].unbind(1) for id in range(6)]
    parents = [id for unit in newborn[0].unbind(1) for id in range(6) if any(map(unit.equal, units[id]))]
    assert sorted(map(parents.count, set(parents))) == [4] * 4
    assert not newborn[1:].any() and learner.pool.routers[6, -1].item() == pytest.approx(0.001)
    assert 6 in learner.pool.slot_of and abs(after.loss - before.loss) < 0.01


def test_each_of_the_five_conditions_can_stop_a_birth():
    def failing(change):
        state = first_state(SMALL, "small", 0)
        state.read, state.control.gap = 10 * SMALL.survival, 0.1
        for each in state.experts:
            each.requested = state.read
        change(state)
        return [name for name, holds in growth.conditions(state).items() if not holds]

    def add(count, age, idle):
        born, requested = ((10 - each) * SMALL.survival for each in (age, idle))
        return lambda state: state.experts.extend([Expert(id=99, born=int(born), requested=int(requested))] * count)

    assert failing(lambda state: None) == failing(add(2, 0.5, 0)) == failing(add(8, 9, 0.7)) == []
    assert failing(add(16, 9, 0)) == ["room"]
    assert failing(add(9, 9, 0.7)) == ["used"]
    assert failing(add(1, 2, 0.7)) == ["earning"]
    assert failing(add(3, 0.5, 0)) == ["fits"]
    assert failing(lambda state: setattr(state.control, "gap", 0.5)) == ["honest"]


def test_pruning_goes_by_idleness_and_never_by_the_gate(tmp_path):
    learner = teach(tiny(tmp_path, survival=10**6), 10)
    state, pool = learner.state, learner.pool
    busy, (unwanted, unread, *recent) = next(iter(state.working_set)), sorted(set(range(8)) - set(state.working_set))
    pool.routers.data[unwanted, -1], pool.routers.data[busy, -1] = 5, 1e-4
    rows, state.read = {id: pool.routers[id].clone() for id in range(8)}, 2 * 10**6
    for id in (*state.working_set, *recent):
        pool.record(id).requested = state.read
    growth.tend(learner, wanted={unread})
    assert set(pool.row_of) == set(range(8)) - {unwanted}
    assert all(torch.equal(pool.routers[row], rows[id]) for id, row in pool.row_of.items())
    state.read, state.trial = 9 * state.read, (unread, 0)
    growth.tend(learner, wanted=set())
    assert len(state.experts) == 4 and set(on_device(state)) <= set(pool.row_of)
    growth.give_birth(learner)
    assert teach(learner, 4).state.experts[-1].id == 8


def paces(means, pace=0.5):
    state = first_state(SMALL, "small", 0)
    state.pace = pace
    for mean in means:
        steer(state, mean)
    return state.pace


def test_the_rate_follows_the_evidence():
    assert paces([2] * 7) == 0.5
    assert paces([2 - 0.01 * step for step in range(9)]) == pytest.approx(0.5 * 1.05**2)
    assert paces([2 - 0.01 * step + 0.03 * (step % 2) for step in range(9)]) == paces([2] * 9)
    assert paces([2] * 9) == pytest.approx(0.5 * 0.98**2)
    assert paces([2, 2.2, 2.2]) == 0.75
    assert paces([2, 2.2, 2]) == 0.5
    assert (paces([2] * 200), paces([2, 3, 3], pace=0.9)) == (0.05, 1)


def test_the_context_grows_only_while_its_far_end_helps(taught):
    papers = {"words": TEXT[:65]}
    last, third = (Score.of(taught, TEXT[start:65]).nats[-16:].mean() for start in (0, 16))
    assert far_gain(taught, papers, sit(taught, papers)) == pytest.approx(third - last, abs=1e-5)
    state = first_state(SMALL, "small", 0)
    for state.control.far_gain, context in [(0.014, 256), (0.016, 257)]:
        lengthen(state)
        assert state.context == context
    back_off(state, state.model_copy())
    assert (state.pace, state.context) == (0.5, 192)


def test_writing_is_the_reading_path_and_goes_on_past_the_window(tmp_path):
    learner = teach(tiny(tmp_path, founders=4), 60)

    def written(count, temperature=0, is_guarded=False, seed=0):
        stream = write(learner, b"12 + 7", temperature, is_guarded, seed)
        return [next(stream).byte for _ in range(count)]

    greedy = written(150)
    assert greedy[:50] == logits_in(learner, np.array([START, *b"12 + 7", *greedy[:49]]))[6:].argmax(-1).tolist()
    assert greedy == written(150, seed=1)
    assert len(set(written(150, is_guarded=True))) > len(set(greedy))
    assert written(40, 1) == written(40, 1) != written(40, 1, seed=1)
