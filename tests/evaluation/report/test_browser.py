"""The report as a reader sees it, held to the tables beside it."""

import re

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from rllib_masked_trading import Experiment, __version__, backtest, load_bars
from rllib_masked_trading.evaluation.report.output import write_analysis
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.workflows.compare import compare
from tests.browser import DESKTOP, PHONE, chromium, facts, fits, opened, settle
from tests.evaluation.markets import FREE, frame, trade
from tests.evaluation.report.helpers import HOSTILE
from tests.market.panels import random_panel
from tests.policies import random_policy

pytestmark = pytest.mark.slowest
CHART = "document.querySelector('#trades .chart')"
PICKER = "[aria-label=Symbol]"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A long that is stopped out, a long that flips, and the short that it flips to."""
    closes = [100] * 20 + [100, 100, 90] + [90] * 20 + [90, 99, 99, 104] + [104] * 40
    bars = frame(closes, HOSTILE)
    targets = pd.Series([1, 0.5, -1, 0], bars["timestamp"][[20, 43, 44, 46]])
    experiment = Experiment(data={"source": bars}, account=FREE, rules={"stop_loss": 0.06})
    return backtest(experiment, targets=targets, out=tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def page(browser, small):
    with opened(browser, small.report) as page:
        yield page


def rows(page):
    """Of the table of round trips, each by its headings."""
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    headings, *cells = page.locator(".trips tr").evaluate_all(script)
    return pd.DataFrame(cells, columns=headings)


def hover(page, marker, section="#trades"):
    marker.hover(force=True)
    label = page.locator(f"{section} .hovertext")
    label.wait_for()
    lines = label.locator("tspan.line").all_text_contents()
    page.mouse.move(0, 0)
    label.wait_for(state="detached")
    return lines


def dates_shown(page):
    settle(page)
    return [pd.Timestamp(end, tz="UTC") for end in page.evaluate(f"{CHART}.layout.xaxis.range")]


def test_a_markers_hover_says_why_its_trade_lost(page):
    buy, *_, stop = page.locator("#trades .scatterlayer .point").all()
    assert hover(page, stop) == [
        *("Sell 1,000 at 94", "2024-01-23", "Profit: -6,000.00 (-6.00%)"),
        *("Closed by stop loss", "Position after: flat"),
    ]
    assert hover(page, buy) == [
        *("Buy 1,000 at 100", "2024-01-22", "Profit of its round trip: -6,000.00 (-6.00%)"),
        *("Later closed by stop loss", "Position after: long 1,000"),
    ]


def test_round_trips_sort_by_figures_and_by_text(page):
    assert rows(page).iloc[-1].to_dict() == {
        **{"Opened": "2024-01-22", "Closed": "2024-01-23", "Bars": "1", "Side": "Long"},
        **{"Profit": "-6,000.00", "Return": "-6.00%", "Closed by": "Stop loss", "Costs": "0.00"},
        **{"Size": "1,000", "Entry": "100.000", "Exit": "94.0000"},
    }
    rising = ["-6,000.00", "-4,984.85", "+4,700.00"]  # 94,000 / 2 × 10%, then 98,700 × 5 / 99
    for expected in (rising, rising[::-1]):
        page.get_by_role("button", name="Profit").click()
        assert rows(page)["Profit"].tolist() == expected
    page.get_by_role("button", name="Side").press("Enter")
    assert rows(page)["Side"].tolist() == ["Long", "Long", "Short"]


def test_a_row_zooms_the_chart_and_the_line_is_drawn_at_the_level_held(page, small):
    whole = dates_shown(page)
    page.locator(".trips tr", has_text="Short").click()
    assert dates_shown(page) == list(pd.to_datetime(["2024-01-31", "2024-03-03"], utc=True))
    assert ", 2024-01-31 to 2024-03-03." in page.inner_text("#trades")
    ticks = {
        tick.text_content(): (box := tick.bounding_box())["y"] + box["height"] / 2
        for tick in page.locator("#trades .y2tick text").all()
    }
    area = page.locator("#trades .nsewdrag").last.bounding_box()
    on_line = """([x, y]) => {
        const path = document.querySelector("#trades .subplot.xy2 .js-line");
        return [-2, -1, 0, 1, 2].some(off => path.isPointInStroke(
            new DOMPoint(x, y + off).matrixTransform(path.getScreenCTM().inverse())));
    }"""
    for day, account in enumerate(small.steps["account"][30:62]):
        y = ticks["0%"] + account["level"] * (ticks["100%"] - ticks["0%"])
        assert page.evaluate(on_line, [area["x"] + area["width"] * (day + 0.5) / 32, y]), day
    page.click("#trades :text('Whole period')")
    assert dates_shown(page) == whole


@pytest.fixture(scope="module")
def million(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("million"), np.random.default_rng(0)
    source = "synthetic:planted?bars=250000&symbols=4&interval=1m&volatility=0.0003"
    result = trade(source, lambda bars: random.choice([-1, -0.5, 0, 0.5, 1], len(bars)))
    analysis = analyse(result)
    write_analysis(analysis, folder)
    return folder, analysis.summary


def test_a_million_bars_with_a_trade_on_most_give_a_small_page(million):
    folder, summary = million
    assert summary["bars"] == 1_000_000 and summary["trades"] > 750_000
    assert (folder / "report.html").stat().st_size < 8_500_000  # room for a walk-forward's charts


def position_is_true(page, held):
    """Every bar in view is on the line, or in a band that says it is one. Returns which."""
    start, end = dates_shown(page)
    held = held[start:end]
    traces = page.evaluate(f"{CHART}.data.filter(t => t.yaxis == 'y2').map(t => [t.x, t.y])")
    drawn = [
        np.take(y, pd.to_datetime(x, utc=True).searchsorted(held.index, "right") - 1)
        for x, y in traces
    ]
    assert len(held) > 5 and ((drawn[0] <= held) & (held <= drawn[-1])).all()
    for place in (".legend", ".caption"):
        assert ("summary" in page.text_content(f"#trades {place}")) == (len(traces) == 2)
    return "line" if len(traces) == 1 else "band"


def test_the_position_is_true_at_every_zoom_of_a_long_history(browser, million):
    folder, _ = million
    steps = pd.read_parquet(
        folder / "steps.parquet", columns=["timestamp", "symbol", "account.level"]
    )
    levels = steps.pivot(index="timestamp", columns="symbol", values="level")
    trades = pd.read_parquet(folder / "trades.parquet", columns=["symbol", "profit"])
    worst = trades.loc[trades["profit"].idxmin()]
    with opened(browser, folder / "report.html") as page:
        assert position_is_true(page, levels[page.inner_text(f"{PICKER} option:checked")]) == "band"
        page.click(".trips th:has-text('Profit')")
        row = page.locator(".trips tbody tr").first
        assert f"{worst['profit']:,.2f}" in row.inner_text()
        row.click()
        assert page.inner_text(f"{PICKER} option:checked") == worst["symbol"]
        kinds = [position_is_true(page, levels[worst["symbol"]])]
        for _ in range(4):
            page.click("#trades [data-zoom='4']")
            kinds.append(position_is_true(page, levels[worst["symbol"]]))
        assert (kinds[0], kinds[-1]) == ("line", "band")


def test_a_tap_on_a_marker_labels_it_and_keeps_the_zoom(browser, small):
    with opened(browser, small.report, viewport=PHONE, is_mobile=True, has_touch=True) as page:
        page.locator(".trips tr", has_text="Stop loss").locator("th").tap()
        zoomed = dates_shown(page)
        page.locator("#trades .scatterlayer .point").last.tap(force=True)
        page.wait_for_timeout(400)  # in which a second tap would make a double one
        page.locator("#trades .hovertext").wait_for()
        assert dates_shown(page) == zoomed
        lines = page.locator("#trades .hovertext tspan.line").all_text_contents()
        assert lines[:2] == ["Sell 1,000 at 94", "2024-01-23"]


@pytest.fixture(scope="module")
def thirty(tmp_path_factory):
    """A book that holds at most 8 of 30 names, and changes them every few days."""
    bars, random = (
        load_bars("synthetic:random-walk?symbols=30&bars=2600&interval=1d"),
        np.random.default_rng(0),
    )
    levels = random.choice([np.nan, 0, 0.1, -0.1], len(bars), p=[0.7, 0.25, 0.03, 0.02])
    targets = bars[["timestamp", "symbol"]].assign(target=levels)
    experiment = Experiment(data={"source": bars}, book={"max_names": 8})
    return backtest(experiment, targets=targets, out=tmp_path_factory.mktemp("thirty"))


@pytest.fixture(scope="module")
def thirty_page(browser, thirty):
    with opened(browser, thirty.report) as page:
        yield page


def test_the_holdings_on_a_date_are_those_of_its_close(thirty_page, thirty):
    page, steps = thirty_page, pd.read_parquet(thirty.report.parent / "steps.parquet")
    steps["weight"] = steps["account"].str["quantity"] * steps["close"] / steps["equity"]
    steps["day"] = steps["timestamp"].dt.strftime("%Y-%m-%d")
    days, held = steps["day"].unique(), steps[steps["weight"] != 0]

    def is_listed(day):
        cells = page.locator("#holdings tbody tr > *").all_inner_texts()
        own = held[held["day"] == day].set_index("symbol")["weight"].map("{:+.2%}".format)
        assert dict(zip(cells[::2], cells[1::2], strict=True)) == own.to_dict()
        return f"At the close of {day}" in page.inner_text(".held")

    assert is_listed(days[-1])
    for day in days[::250]:
        page.fill("#holdings input", day)
        assert is_listed(day)
    assert "thinned" in page.inner_text("#holdings .caption")
    for _ in range(3):
        page.click("#holdings :text('Zoom in')")
    first, last = re.findall(r"[\d-]{10}", caption := page.inner_text("#holdings .caption"))
    cells = page.locator("#holdings .barlayer .point")
    assert "Each cell is one close" in caption
    assert cells.count() == held["day"].between(first, last).sum()
    for cell in (cells.nth(20), cells.nth(70)):
        name, words = hover(page, cell, "#holdings")
        cell.click(force=True)
        page.mouse.move(0, 0)
        page.locator("#holdings .hovertext").wait_for(state="detached")
        day = page.input_value("#holdings input")
        weight = held.set_index(["symbol", "day"])["weight"][name, day]
        assert words == f"{day}: {weight:+.2%}" and is_listed(day)


def test_a_thinned_line_says_so_and_shows_each_bar_when_zoomed_in(thirty_page, thirty):
    box = thirty_page.locator(".timeline").first
    assert "thinned" in box.locator(".caption").inner_text()
    box.get_by_text("Zoom in", exact=True).click()
    box.get_by_label("Later").click()
    x, y = box.locator(".chart").evaluate("chart => [chart.data.at(-1).x, chart.data.at(-1).y]")
    assert "thinned" not in box.locator(".caption").inner_text()
    assert len(y) > 600 and y == approx(thirty.equity[x[0] : x[-1]].to_numpy())


def test_round_trips_are_all_there_by_name_and_date(thirty_page, thirty):
    page, summary = thirty_page, thirty.summary
    assert summary["round_trips"] > 2000 and summary["open_trades"]
    assert page.inner_text(".found").startswith(f"{summary['round_trips']:,} closed trades")
    assert (rows(page)["Closed by"] == "Still open").sum() == summary["open_trades"]
    page.click(".more")
    assert len(rows(page)) == 400
    ended = thirty.trades.dropna(subset="profit")
    name = ended["symbol"].iloc[-1]
    days = ended[ended["symbol"] == name]["timestamp"].dt.strftime("%Y-%m-%d").tolist()[10:15]
    page.select_option("#trips select", label=name)
    page.fill("[name=from]", days[0])
    page.fill("[name=to]", days[-1])
    listed = rows(page)
    assert set(listed["Symbol"]) == {name} and set(days) <= set(listed["Closed"])
    assert (listed["Opened"] <= days[-1]).all() and (listed["Closed"] >= days[0]).all()


def test_the_picker_and_the_chart_name_one_symbol_also_after_back(thirty_page, thirty):
    page, closes = thirty_page, thirty.steps.set_index(["symbol", "timestamp"])["close"]

    def symbol_shown():
        name = page.inner_text(f"{PICKER} option:checked")
        x, y = page.evaluate(f"[{CHART}.data[0].x[0], {CHART}.data[0].y[0]]")
        assert y == approx(closes[name, pd.Timestamp(x, tz="UTC")])
        assert page.text_content("#trades .legendtitletext") == name
        return name

    page.click("#trades :text-is('Zoom in')")
    zoomed, first = dates_shown(page), symbol_shown()
    other = next(name for name in thirty.summary["symbols"] if name != first)
    page.select_option(PICKER, label=other)
    assert symbol_shown() == other and dates_shown(page) == zoomed
    page.goto("about:blank")
    page.go_back()
    settle(page)
    symbol_shown()


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    """A policy's, with names that halt and delist, and long ones that would break a page."""
    bars = random_panel(np.random.default_rng(5), 8, 260).replace({"N0": HOSTILE, "N1": "W" * 70})
    sections = {
        "data": {"source": bars, "jumps": "real", "features": ["returns"], "window": 2},
        "account": {"positions": [-0.3, 0, 0.3], "fee_min": 2, "delist_after_days": 2},
        "rules": {"stop_loss": 0.03, "min_hold_bars": 2},
        "book": {"max_names": 3},
    }
    policy, _ = random_policy(sections, seed=1)
    return policy, backtest(policy, data=bars, split="all", out=tmp_path_factory.mktemp("book"))


@pytest.fixture(scope="module")
def book_page(browser, book):
    with opened(browser, book[1].report) as page:
        yield page


def test_the_top_says_what_the_report_is_about(book_page, book):
    policy, result = book
    found = facts(book_page)
    assert result.report.parent.name in book_page.inner_text("header")
    assert HOSTILE in found["Symbols"] and found["Data"] == "DataFrame"
    assert found["Costs"].startswith("Fee 1 bps; minimum fee 2; slippage 1 bps; borrowing 0.5% a")
    assert found["Rules"] == "Minimum hold 2 bars; stop loss 3%; drift past a limit 2%"
    assert found["Book"] == "One pool of cash; limit on names held 3"
    assert found["Fingerprint"] == policy.fingerprint and found["Version"].endswith(__version__)
    dates = re.findall(r"[\d-]{10}", " ".join(map(found.get, ("Training", "Validation", "Test"))))
    assert len(dates) == 6 and dates == sorted(dates) and dates[-1] == result.summary["last"][:10]
    assert not re.search("min_hold_bars|max_names|stop_loss", book_page.inner_text("main"))


def test_dragging_zooms_a_name_of_a_book_and_a_write_off_ends_its_position(book_page, book):
    page, trades, steps = book_page, book[1].trades, book[1].steps
    gone = trades[trades["reason"] == "delisted"].iloc[0]
    own = steps[steps["symbol"] == gone["symbol"]].set_index("timestamp")["account"]
    held = own.map(lambda account: account["level"])
    held = held.combine_first(pd.Series([0], [gone["timestamp"]])).sort_index()
    page.select_option(PICKER, label=gone["symbol"])
    whole = dates_shown(page)
    assert position_is_true(page, held) == "line"
    area = page.locator("#trades .nsewdrag").first
    area.hover(position={"x": 200, "y": 99})
    page.mouse.down()
    page.mouse.move(area.bounding_box()["x"] + 500, area.bounding_box()["y"] + 99, steps=3)
    page.mouse.up()
    start, end = dates_shown(page)
    assert whole[0] < start < end < whole[1] and position_is_true(page, held) == "line"
    assert f"Showing {gone['symbol']}, {held[start:].index[0]:%Y-%m-%d}" in page.inner_text(
        "#trades"
    )
    for _ in range(10):  # on a busy machine, two clicks may come too far apart to be a double one
        page.wait_for_timeout(400)
        area.dblclick(position={"x": 200, "y": 99})
        if dates_shown(page) != [start, end]:
            break
    assert dates_shown(page) == whole
    page.click(".more")
    listed = rows(page).query("`Closed by` != 'Still open'")
    profits = listed["Profit"].str.replace(",", "").astype(float)
    assert sorted(profits) == approx(sorted(trades["profit"].dropna()), abs=0.006)


def lightness(page, selector, style):
    colour = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{style}")
    return np.mean([float(part) for part in re.findall(r"\d+", colour)[:3]]) / 255


def test_it_reads_on_a_phone_in_the_dark_and_prints_light(book_page):
    page, texts = book_page, [("h1", "color"), (".xtick text", "fill"), (".legendtext", "fill")]
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    assert fits(page, 390)
    months = [cell.bounding_box() for cell in page.locator(".months [data-month]").all()]
    assert len(months) >= 12 and all(0 < box["x"] < 390 - box["width"] for box in months)
    page.locator("#trips .cue").wait_for()
    assert lightness(page, "section", "backgroundColor") < 0.2
    assert all(lightness(page, *text) > 0.6 for text in texts)
    assert page.locator(".main-svg").first.evaluate("svg => svg.style.background").endswith(" 0)")

    page.set_viewport_size(DESKTOP)
    assert fits(page, 1100)
    page.evaluate(
        """addEventListener("beforeprint", () => {
            const charts = document.querySelectorAll(".chart .main-svg");
            window.printed = [...charts].map(svg => svg.clientWidth);
        })"""
    )
    assert page.pdf(format="A4").startswith(b"%PDF")
    assert 600 < max(page.evaluate("printed")) <= 703  # A4, less its margins
    page.emulate_media(media="print")
    assert lightness(page, "section", "backgroundColor") == 1
    assert all(lightness(page, *text) < 0.45 for text in texts)
    assert page.locator(".trips tbody tr:visible").count() == 25
    cut = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth + 1).length"
    assert page.locator(".scroll").evaluate_all(cut) == 0


def test_a_comparison_on_a_phone(browser, small, tmp_path):
    name = "<img src=x onerror=alert(1)>" + "W" * 60
    (tmp_path / name).symlink_to(small.report.parent)
    bars = frame(np.linspace(100, 120, 80), HOSTILE)
    held = backtest(
        Experiment(data={"source": bars}), targets=pd.Series([1], bars["timestamp"][:1])
    )
    found = compare(tmp_path / name, held, out=tmp_path / "out")
    with opened(browser, found.report, viewport=PHONE, is_mobile=True, has_touch=True) as page:
        assert fits(page, 390)
        assert page.locator(".legendtext").all_text_contents() == [f"{name[:29]}…", "Run 2"]
        assert name in page.inner_text("main") and "Stop loss" in page.inner_text("main")
        assert facts(page)["Symbols"] == HOSTILE and "Costs" not in facts(page)
        differing = page.inner_text("#differing")
        assert "Fee 1 bps; slippage 1 bps" in differing and "Stop loss 6%" in differing
