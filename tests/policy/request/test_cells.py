from datetime import datetime
from zoneinfo import ZoneInfo

import pandas as pd

from rllib_masked_trading.policy.request import cells


def test_kept_times_are_few_and_each_zone_has_its_own(monkeypatch):
    monkeypatch.setattr(cells, "KEPT_TIMES", 5)
    days = pd.date_range("1971-03-01 09:30", periods=12, unit="us")
    texts = [day.isoformat() for day in days]
    for zone in ("Asia/Tokyo", "America/Lima"):
        assert (cells.read_times(texts, zone) == days.tz_localize(zone).asi8).all()
        assert len(cells._known_times(zone)) <= 5


def test_the_hour_that_comes_twice_has_two_times():
    first = datetime(2023, 11, 5, 1, tzinfo=ZoneInfo("America/New_York"))
    before, after = (cells.read_times([first.replace(fold=fold)], "UTC")[0] for fold in (0, 1))
    assert after - before == 3_600_000_000
