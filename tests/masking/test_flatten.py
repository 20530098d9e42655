import copy

import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import flat_space, flatten, unflatten
from tests.masking.envs import NESTED


@pytest.mark.parametrize("leading", [(6,), (2, 3)])
@pytest.mark.parametrize(
    "space",
    [NESTED, spaces.Discrete(4), spaces.Box(0, 1, ()), spaces.MultiDiscrete([[2, 3], [4, 2]])],
)
def test_flatten_agrees_with_gymnasium(space, leading):
    space = copy.deepcopy(space)
    space.seed(0)
    samples = [space.sample() for _ in range(6)]
    batch = tree.map_structure(
        lambda *parts: torch.as_tensor(np.stack(parts)).unflatten(0, leading), *samples
    )
    rows = flatten(space, batch)
    assert rows.shape == (*leading, *flat_space(space).shape)
    expected = np.stack([spaces.flatten(space, sample) for sample in samples])
    np.testing.assert_array_equal(rows.reshape(6, -1), expected)


def test_a_space_without_a_fixed_size_is_refused():
    with pytest.raises(UserError, match="cannot read the observation space Sequence"):
        flat_space(spaces.Dict({"orders": spaces.Sequence(spaces.Discrete(2))}))


def test_unflatten_gives_back_what_was_flattened():
    batches = batch_space(NESTED, 7)
    batches.seed(0)
    values = tree.map_structure(torch.tensor, batches.sample())
    torch.testing.assert_close(unflatten(NESTED, flatten(NESTED, values)), values)
