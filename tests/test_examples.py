"""The tours and the job shop, beside the benchmark's own checks of a tour and of a schedule."""

import numpy as np
import pytest

from benchmarks.items import RULES, dispatch, length, makespan
from examples.job_shop import TAILLARD, JobShop, generate, read
from examples.tours import Tour
from rllib_masked_trading import UserError

TIMES, ROUTES = [[3, 2, 2], [2, 1, 4]], [[0, 1, 2], [0, 2, 1]]
TAILLARDS = """Nb of jobs, Nb of Machines, Time seed, Machine seed, Upper bound, Lower bound
   2   3  11  12  11  7\nTimes\n 3 2 2\n 2 1 4\nMachines\n 1 2 3\n 1 3 2\n"""


def played(env):
    """At random: the actions, the return, the last info and the last state."""
    rng, actions, total, over = np.random.default_rng(0), [], 0, False
    with env.uncompiled():
        env.reset(seed=0)
        while not over:
            actions.append(int(rng.choice(np.flatnonzero(env.action_masks()))))
            _, reward, over, _, info = env.step(actions[-1])
            total += reward
        return actions, total, info, env.read_state()


def test_a_tours_return_is_minus_its_length():
    order, total, _, state = played(Tour(9))
    assert -total == pytest.approx(length(state["xy"], order))


def test_the_shop_makes_a_sound_schedule_and_reports_its_makespan(tmp_path):
    times, routes = generate(6, 5, 1, 2)
    np.savetxt(tmp_path / "shop", np.vstack([times, routes + 1]), "%d", header="6 5", comments="")
    _, total, info, state = played(JobShop(tmp_path / "shop"))
    assert info["makespan"] == makespan(times, routes, state["begin"]) == state["least"] - total


def test_the_generator_gives_taillards_instances():
    times, routes = generate(*TAILLARD["ta01"])
    assert (times[0, :4].tolist(), routes[0, :4].tolist()) == ([94, 66, 10, 53], [6, 12, 4, 7])
    for name, rule, published in [
        ("ta01", "shortest operation", 1462),
        ("ta41", "first in, first out", 2543),
    ]:
        shop = generate(*TAILLARD[name])
        assert makespan(*shop, dispatch(*shop, RULES[rule])) == published


@pytest.mark.parametrize(
    "text",
    [
        TAILLARDS,
        "\ufeff" + (TAILLARDS + TAILLARDS.replace("3 2 2", "9 9 9")).replace("\n", "\r\n"),
        "# instance two\n2\t3\n0 3 1 2 2 2\n0 2 2 1 1 4\n",
    ],
)
def test_a_shop_is_read_from_either_format(tmp_path, text):
    (tmp_path / "shop").write_bytes(text.encode())
    assert [table.tolist() for table in read(tmp_path / "shop")] == [TIMES, ROUTES]


@pytest.mark.parametrize("text", ["", "2\n", TAILLARDS[:-7], TAILLARDS.replace("1 3 2", "1 3 3")])
def test_a_file_that_holds_no_whole_shop_is_refused(tmp_path, text):
    (tmp_path / "shop").write_text(text)
    with pytest.raises(UserError, match="holds no job shop"):
        read(tmp_path / "shop")
