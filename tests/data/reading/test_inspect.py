import json

import pandas as pd
import pytest
import yaml
from rich.console import Console

from rllib_masked_trading.data.inspection.summary import inspect, render
from rllib_masked_trading.data.inspection.template import starter_experiment
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError


def shown(summary):
    console = Console(width=200)
    with console.capture() as capture:
        console.print(render(summary))
    return capture.get()


def test_what_was_understood(write):
    rows = [f"2024-01-02 {hour}:00+01:00,{hour}.1,3,7,x\n" for hour in (10, 11, 12, 15)]
    summary = inspect(DataSettings(source=write("Date,Last,Adj Close,rsi,note\n" + "".join(rows))))
    assert json.loads(json.dumps(summary))["symbols"] == {
        "bars": {
            "bars": 4,
            "first": "2024-01-02T09:00:00+00:00",
            "last": "2024-01-02T14:00:00+00:00",
            "first_close": 10.1,
            "last_close": 15.1,
            "gaps": 1,
            "longest_gap": {"after": "2024-01-02T11:00:00+00:00", "length": "3h"},
        }
    }
    assert (summary["interval"], summary["columns"]) == ("1h", ["rsi"])
    assert "close from Last" in shown(summary) and "10.1 to 15.1" in shown(summary)


def test_one_row_is_shown_though_too_few_to_train_on(write):
    summary = inspect(DataSettings(source=write("t,c\n1705415400000,5\n")))
    assert (summary["symbols"]["bars"]["bars"], summary["interval"]) == (1, None)
    assert "too few bars" in summary["problems"][0] and "Cannot train" in shown(summary)


def test_closes_outside_their_bar_are_shown_but_not_traded(write):
    settings = DataSettings(source=write("date,open,high,low,close\n2024-01-02,10,12,9,8\n"))
    summary = inspect(settings)
    assert summary["symbols"]["bars"]["first_close"] == 8
    with pytest.raises(UserError, match=r"row 2.*data\.outside_range") as caught:
        read_bars(settings)
    assert str(caught.value) in summary["notes"]


def test_a_files_text_stays_text(write):
    text = shown(inspect(DataSettings(source=write("date,symbol,close\n2024-01-02,[/b]\x1b[2J,1"))))
    assert r"[/b]\x1b[2J" in text


@pytest.mark.parametrize("name", ["bars.csv", 'a: #"$b" \\ é\n.csv', "null"])
def test_the_starter_points_at_its_source_from_its_own_folder(write, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write('date,close,"x: [1]\nrun: 2"\n2024-01-02,1,2\n', name)
    text = starter_experiment(name, tmp_path / "experiments")
    assert yaml.safe_load(text)["data"]["source"] == f"../{name}"
    data = DataSettings.parse(yaml.safe_load(text.replace("# columns:", "columns:"))["data"])
    assert "x: [1]\nrun: 2" in read_bars(data.relative_to(tmp_path / "experiments")).columns


def test_the_starter_says_what_a_file_needs_and_refuses_a_missing_one(write, tmp_path):
    text = starter_experiment(str(write("date,close\n01/02/2024,1\n")), tmp_path)
    assert "data.date_order" in text and "data" in yaml.safe_load(text)
    with pytest.raises(UserError, match="no such file"):
        starter_experiment(str(tmp_path / "none.csv"), tmp_path)


def test_each_symbols_gaps_are_judged_by_its_own_interval():
    frames = [
        pd.DataFrame({"symbol": freq, "close": 1.0}, pd.date_range("2024", periods=n, freq=freq))
        for freq, n in (("h", 500), ("D", 20))
    ]
    summary = inspect(DataSettings(source=pd.concat(frames)))
    assert [symbol["gaps"] for symbol in summary["symbols"].values()] == [0, 0]
    assert "1h, 1d" in shown(summary)
