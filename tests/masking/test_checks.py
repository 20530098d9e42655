import numpy as np
import pytest
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.checks import check_mask, check_observation
from rllib_masked_trading.masking.spaces import layout_of

BOX = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float32])
def test_any_dtype_gives_a_boolean_copy(dtype):
    mask = np.array([1, 0, 1], dtype)
    checked = check_mask(mask, 3)
    mask[:] = 0
    assert checked.dtype == bool
    assert checked.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (None, "missing"),
        (1, "length must be 3"),
        ([1, 0], "length must be 3"),
        ([[1, 0, 1], [1]], "ragged"),
        ([1, 2, 0], "holds 2"),
        ([1, -1, 0], "holds -1"),
        ([1, np.nan, 0], "holds nan"),
        ([0, -np.inf, 0], "holds -inf"),
        (["1", "0", "1"], "holds '1'"),
        ([0, 0, 0], "empty on a live step"),
        ([[1, 0, 0], [0, 0, 0]], r"empty on a live step \(row 1\)"),
    ],
)
def test_a_bad_mask_is_refused_by_name(mask, cause):
    with pytest.raises(MaskError, match=cause):
        check_mask(mask, 3)


def test_only_live_rows_need_a_legal_action():
    masks = [[1, 0], [0, 0]]
    assert check_mask(masks, 2, live=np.array([True, False])).sum() == 1
    with pytest.raises(MaskError, match="row 1"):
        check_mask(masks, 2, live=np.array([False, True]))


def test_a_branch_with_nothing_legal_takes_0_unless_all_have_nothing():
    masks = [[0, 1, 0, 0, 1], [0, 1, 0, 0, 0], [0, 0, 0, 0, 0]]
    checked = check_mask(masks, (2, 3), live=np.array([True, True, False]))
    assert checked.tolist() == [[0, 1, 0, 0, 1], [0, 1, 1, 0, 0], [0, 0, 0, 0, 0]]
    with pytest.raises(MaskError, match=r"empty on a live step \(row 2\)"):
        check_mask(masks, (2, 3))


def test_a_vector_env_gives_a_mask_for_each_env():
    with pytest.raises(MaskError, match=r"must have shape \(4, 2\)"):
        check_observation({"observations": 0, "action_mask": [1, 0]}, 2, rows=4)


def masked(length, **more):
    return spaces.Dict({"observations": BOX, "action_mask": spaces.MultiBinary(length), **more})


def test_a_masked_space_gives_the_masks_length():
    assert layout_of(masked(3), spaces.Discrete(3)).mask_size == 3
    assert layout_of(masked(7), spaces.MultiDiscrete([2, 5])).mask_size == 7


@pytest.mark.parametrize(
    ("observation_space", "action_space", "cause"),
    [
        (BOX, spaces.Discrete(3), "mask is missing.*MaskedEnv"),
        (spaces.Dict({"observations": BOX}), spaces.Discrete(3), "mask is missing"),
        (masked(3, cash=BOX), spaces.Discrete(3), "not .*'cash'"),
        (masked(4), spaces.Discrete(3), "length must be 3"),
        (masked(10), spaces.MultiDiscrete([2, 5]), "length must be 7"),
        (masked(2), BOX, "continuous action space"),
        (masked(3), spaces.MultiBinary(2), "length must be 4.*which bits may be 1"),
        (masked(2), spaces.Text(2), "cannot be masked"),
        (masked(3), spaces.Discrete(3, start=-1), "must start at 0"),
    ],
)
def test_bad_spaces_are_refused_by_name(observation_space, action_space, cause):
    with pytest.raises(MaskError, match=cause):
        layout_of(observation_space, action_space)
