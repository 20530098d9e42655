import pytest

from rllib_masked_trading.market.orders import Fill, Order, as_state, read_owed, read_waiting


def test_a_fill_takes_its_side_target_and_stop_from_its_order():
    assert Order.of("A", 20, 0.5).fill(101.5, fee=1) == Fill(20, 101.5, 0.5, 1)
    stop = Order.of("A", -20, 0, "trailing_stop")
    assert stop.fill(90, quantity=5) == Fill(-5, 90, 0, stop=True)
    assert not Order.of("A", -20, 0, "take_profit").fill(120).stop


@pytest.mark.parametrize("is_exit", [False, True])
def test_a_name_that_is_owed_and_waits_stores_both_orders(is_exit):
    stored = {"owed": -3.0, "owed_level": 0.5, "waiting": 0.0, "waiting_is_exit": is_exit}
    owed, waiting = (read({"level": 1, **stored}) for read in (read_owed, read_waiting))
    assert (owed.side, owed.quantity, owed.target, waiting.target) == ("sell", 3, 0.5, 0)
    assert as_state(owed) | as_state(waiting) == stored
