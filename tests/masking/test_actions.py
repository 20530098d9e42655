import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import data_equivalence

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.checks import check_mask
from rllib_masked_trading.masking.distribution import MaskedDistribution, masked_parameters
from rllib_masked_trading.masking.parts import mask_space_of
from tests.masking.rich import AMOUNT, CASES, flags, playable_mask


@pytest.fixture(params=CASES)
def case(request):
    case = CASES[request.param]
    case.actions.seed(0), case.masks.seed(0), torch.manual_seed(0)
    return case


def distribution(layout, outputs, mask):
    flat = torch.tensor(check_mask(mask, layout, live=False)).expand(*outputs.shape[:-1], -1)
    return MaskedDistribution(layout, masked_parameters(layout, outputs, flat))


def test_every_way_to_choose_gives_a_legal_action_however_large_the_logits(case):
    layout, rng = ActionLayout(*case[:2]), np.random.default_rng(0)
    for _ in range(10):
        mask = playable_mask(case)
        own = distribution(layout, 1e4 * torch.randn(2, 3, layout.output_size), mask)
        rows = torch.cat([own.sample(), own.greedy()]).flatten(0, 1).numpy()
        actions = [layout.from_columns(row, rescale=True) for row in rows]
        for action in [*actions, layout.random_action(check_mask(mask, layout), rng)]:
            assert case.actions.contains(action)
            assert case.legal(mask, action)


def test_masks_and_actions_go_to_flat_rows_and_back(case):
    layout = ActionLayout(*case[:2])
    for _ in range(30):
        mask, action = case.masks.sample(), case.actions.sample()
        flat = check_mask(mask, layout, live=False)
        assert data_equivalence(layout.nested_mask(flat), mask)
        assert data_equivalence(layout.from_columns(layout.to_columns(action)), action)
        assert layout.allows(flat, action) == bool(case.legal(mask, action))
        assert (
            layout.flat_mask(layout.nested_mask(torch.tensor(flat)), torch).numpy() == flat
        ).all()
    guessed = ActionLayout(case.actions, mask_space_of(mask, case.actions))
    assert (guessed.parts, guessed.slots) == (layout.parts, layout.slots)


@pytest.mark.parametrize("name", ["branches", "pairs", "triples", "may-set", "bits"])
def test_probabilities_entropy_and_kl_equal_sums_over_every_legal_action(name):
    case = CASES[name]
    case.actions.seed(1), case.masks.seed(1), torch.manual_seed(1)
    layout, sizes = ActionLayout(*case[:2]), getattr(case.actions, "nvec", [2] * 3)
    every = np.array(list(itertools.product(*map(range, sizes))))
    for _ in range(5):
        mask = playable_mask(case)
        legal = torch.tensor([bool(case.legal(mask, action)) for action in every])
        outputs = torch.randn(2, 1, layout.output_size).expand(-1, len(every), -1)
        p, q = (distribution(layout, each, mask) for each in outputs)
        log_p, log_q = (each.log_prob(torch.tensor(every)) for each in (p, q))
        assert log_p[~legal].isneginf().all()
        chance, log_p, log_q = log_p[legal].exp(), log_p[legal], log_q[legal]
        assert chance.sum() == pytest.approx(1, abs=1e-5)
        assert p.entropy()[0] == pytest.approx(-float(chance @ log_p), abs=1e-5)
        assert p.kl(q)[0] == pytest.approx(float(chance @ (log_p - log_q)), abs=1e-5)


def test_the_later_choice_is_conditioned_on_the_earlier():
    layout = ActionLayout(MultiDiscrete([3, 3]), flags(3, 3))
    mask = [[1, 1, 1], [0, 1, 0], [0, 0, 0]]
    first, second = [3.0, 2, 99], [[3.0, 3, 4], [99, 1, 99], [1, 1, 1]]
    outputs = torch.tensor([*first, *np.ravel(second)]).float().log()
    own = distribution(layout, outputs.expand(20_000, -1), mask)
    drawn = np.bincount((own.sample() @ torch.tensor([3.0, 1])).long(), minlength=9) / 20_000
    assert drawn == pytest.approx([0.18, 0.18, 0.24, 0, 0.4, 0, 0, 0, 0], abs=0.01)
    assert own.greedy()[0].tolist() == [0, 2]  # the likeliest piece, and not the likeliest pair


def test_a_box_beside_a_choice_is_a_plain_gaussian():
    layout = ActionLayout(Tuple([Box(-9, 9, (1,)), Discrete(2)]))
    own = distribution(layout, torch.tensor([1.0, math.log(2), 5, 0]), [0, 1])
    columns = torch.tensor(layout.to_columns(([3.0], 1)))
    assert own.log_prob(columns) == pytest.approx(-0.5 - math.log(2 * math.sqrt(2 * math.pi)))
    assert own.entropy() == pytest.approx(0.5 * math.log(2 * math.pi * math.e * 4))
    assert layout.from_columns(own.greedy().numpy(), rescale=True) == ([9], 1)


@pytest.mark.parametrize("empty", [False, True])
def test_gradients_are_finite_even_for_an_empty_mask(case, empty):
    layout = ActionLayout(*case[:2])
    mask = layout.nested_mask(np.zeros(layout.mask_size)) if empty else playable_mask(case)
    outputs = torch.randn(2, layout.output_size, requires_grad=True)
    p, q = (distribution(layout, each, mask) for each in outputs)
    (1e6 * (p.log_prob(p.sample()) + p.entropy() + q.kl(p))).backward()
    assert outputs.grad.isfinite().all()


ORDER = Dict(kind=Discrete(2), side=Discrete(2), amount=AMOUNT)


@pytest.mark.parametrize(
    ("actions", "masks", "cause"),
    [
        (MultiDiscrete([2, 3]), flags(3, 2), r"Shape \(2, 3\) says which combinations"),
        (ORDER, Dict(kind=flags(2)), r"Dict of \['kind', 'side'\]"),
        (ORDER, Dict(kind=flags(2), side=flags(2), amount=flags(2)), "none for a Box"),
        (ORDER, Dict(kind=flags(2), side=flags(3)), r"at \['side'\].*length must be 2"),
        (Tuple([AMOUNT, AMOUNT]), flags(2), "continuous action space"),
        (Tuple([Discrete(2), Box(0, 3, (1,), int)]), flags(2), "Box of floats"),
        (MultiDiscrete([3000, 3000]), flags(3000, 3000), "the limit is"),
    ],
)
def test_spaces_that_do_not_fit_are_refused_by_name(actions, masks, cause):
    with pytest.raises(MaskError, match=cause):
        ActionLayout(actions, masks)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ({"kind": [1, 0]}, r"dict of \['kind', 'side'\]"),
        ({"kind": [1, 0], "side": [1, 0], "amount": [1, 0]}, "each discrete part"),
        ({"kind": [1, 0], "side": [1, 2]}, r"at \['side'\] holds 2"),
        ({"kind": [1, 0], "side": [[1, 0]]}, r"must have shape \(2,\)"),
        ({"kind": [0, 0], "side": [0, 0]}, "empty on a live step"),
    ],
)
def test_a_bad_nested_mask_is_refused_by_name(mask, cause):
    with pytest.raises(MaskError, match=cause):
        check_mask(mask, ActionLayout(ORDER, Dict(kind=flags(2), side=flags(2))))


def test_gymnasiums_own_forms_of_a_mask_are_read():
    branches, each = MultiDiscrete([2, 2]), (np.array([1, 0]), np.array([0, 1]))
    assert mask_space_of(each, branches) == flags(4)
    assert mask_space_of(np.array(each), branches) == flags(2, 2)
    assert check_mask(each, ActionLayout(branches)).tolist() == [True, False, False, True]
    mixed, mask = Tuple([AMOUNT, Discrete(2)]), (None, np.array([0, 1]))
    assert check_mask(mask, ActionLayout(mixed, mask_space_of(mask, mixed))).tolist() == [0, 1]
