"""Many observations in one call, greedy or sampled."""

import collections

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from jsonschema import validate
from pydantic_core import from_json

from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.spaces import flat_rows
from rllib_masked_trading.policy.decide.decision import plain
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.workflows.serve import answers
from rllib_masked_trading.workflows.serve.schema import request_schemas
from tests.masking.rich import CASES, playable_mask
from tests.policy.decide.spaces import SPACES
from tests.serving import env_policy

FOUR = ActionLayout(spaces.Discrete(4))
PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, ())])


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("space", [*SPACES, PAIR], ids=lambda space: type(space).__name__)
def test_every_form_of_a_batch_gets_the_actions_of_single_calls(space, rows):
    policy, batched = env_policy(space, FOUR), batch_space(space, rows)
    batched.seed(rows)
    batch, masks = batched.sample(), 1 - np.eye(4, dtype=int)[np.arange(rows) % 4]
    each = list(iterate(batched, batch))
    flat = np.array([spaces.flatten(space, one) for one in each])
    assert flat_rows(space, batch, (rows,)).tolist() == flat.tolist()
    expected = [policy.act_on_observation(*row).action for row in zip(each, masks, strict=True)]
    for given in (batch, each, flat):
        assert policy.act_on_observations(given, masks).tolist() == expected
    together = {"observations": batch, "action_mask": masks}
    assert policy.act_on_observations(together).tolist() == expected


@pytest.mark.parametrize("name", CASES)
def test_drawn_actions_of_any_space_are_legal(name):
    case = CASES[name]
    case.masks.seed(0)
    policy = env_policy(spaces.Discrete(2), ActionLayout(case.actions, case.masks))
    masks = [playable_mask(case) for _ in range(30)]
    drawn = policy.act_on_observations(np.ones(30, int), masks, sample=True, seed=0)
    for mask, action in zip(masks, iterate(batch_space(case.actions, 30), drawn), strict=True):
        assert case.legal(mask, action) and action in case.actions


@pytest.mark.parametrize(
    ("layout", "mask"),
    [(FOUR, [1, 0, 1, 1]), (ActionLayout(*CASES["pairs"][:2]), 1 - np.eye(3, 4, dtype=int))],
)
def test_draws_follow_the_scores_and_repeat_with_their_seed(layout, mask):
    policy, rows = env_policy(spaces.Discrete(2), layout), 2000
    batch = np.zeros(rows, int), np.array([mask] * rows)
    drawn = policy.act_on_observations(*batch, True, 1)
    cells = np.ravel_multi_index(drawn.reshape(rows, -1).T, np.shape(mask))
    shares = [collections.Counter(cells)[cell] / rows for cell in range(np.size(mask))]
    assert shares == pytest.approx(policy.act_on_observation(0, mask).scores, abs=0.03)
    first = [part[:50] for part in batch]
    assert (policy.act_on_observations(*first, True, 1) == drawn[:50]).all()
    assert (policy.act_on_observations(*first, True, 2) != drawn[:50]).any()


@pytest.mark.parametrize(
    ("observations", "masks", "cause"),
    [
        (np.zeros((2, 3)), np.ones((3, 4)), r"must have shape \(2, 4\)"),
        (np.zeros((2, 3)), [[1, 1, 1, 1], [0, 0, 0, 0]], "at least one true"),
        (np.zeros((2, 2)), np.ones((2, 4)), "array of 6 numbers"),
        ([[0, 0, 0], [0, np.nan, 0]], np.ones((2, 4)), r"finite.*\(row 1\)"),
        ([[0, 0, 0]], np.ones((2, 4)), "must be a list of 1"),
        (np.zeros((2, 3)), None, "is missing"),
        (3, np.ones((1, 4)), "must be a batch"),
    ],
)
def test_a_bad_batch_is_refused_by_name(observations, masks, cause):
    with pytest.raises(InputError, match=cause):
        env_policy(spaces.Box(-1, 1, (3,)), FOUR).act_on_observations(observations, masks)


@pytest.mark.parametrize("case", [None, CASES["dict"]], ids=["discrete", "dict"])
def test_the_batch_route_answers_each_and_gives_the_seed_of_its_draws(case):
    policy = env_policy(spaces.Discrete(2), ActionLayout(*case[:2]) if case else FOUR)
    good = {"observation": 1, "action_mask": plain(playable_mask(case)) if case else [1, 0, 1, 1]}

    def ask(**body):
        return from_json(answers.as_json(answers.ANSWERS["/v1/act/batch"](policy, body)))

    answer = ask(requests=[good, good | {"observation": 2}, {"bars": []}])
    assert [each.get("field") for each in answer["results"]] == [None, "observation", "bars"]
    assert answer["results"][0] == from_json(answers.as_json(policy.act_on_observation(**good)))
    assert (answer["refused"], answer["seed"]) == (2, None)
    body = {"requests": [good] * 40, "sample": True}
    validate(body, request_schemas(policy)["/v1/act/batch"])
    drawn = ask(**body)
    assert len({str(each["action"]) for each in drawn["results"]}) > 1
    assert ask(**body, seed=drawn["seed"]) == drawn
