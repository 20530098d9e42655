import pandas as pd

from rllib_masked_trading.policy.request import cells


def test_kept_times_are_few_and_each_zone_has_its_own(monkeypatch):
    monkeypatch.setattr(cells, "KEPT_TIMES", 5)
    days = pd.date_range("1971-03-01 09:30", periods=12, unit="us")
    texts = [day.isoformat() for day in days]
    for zone in ("Asia/Tokyo", "America/Lima") * 2:
        assert (cells.read_times(texts, zone) == days.tz_localize(zone).asi8).all()
        assert len(cells._known_times(zone)) <= 5
