"""Draws demo.png, band.png and report.png from the two runs of `make demo`.

python docs/pictures.py runs/costly runs/sp500
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.dates import DateFormatter, YearLocator
from matplotlib.ticker import PercentFormatter
from playwright.sync_api import sync_playwright

from rllib_masked_trading.data.synthetic import expected_gain
from rllib_masked_trading.evaluation.report.band import curves

DOCS = Path(__file__).parent
COSTLY = runpy.run_path(str(DOCS.parent / "examples/costly.py"))
BLUE, RED, GREY = "#2f6fde", "#d9453a", "#a9b0bc"


def draw_band(axes, run):
    """Returns the learned policy's fraction of the best expected gain."""
    signal, policies = COSTLY["decisions"](run)
    _, *both = policies.values()
    learned, best = (curves(signal, np.append(0, own[:-1]), own) for own in both)
    for held, colour, side in ((-1, RED, "if short"), (1, BLUE, "if long")):
        axes.plot(*learned[held].values(), color=colour, label=f"Learned, {side}")
    for held, label in ((-1, "Optimum"), (1, "_")):
        axes.plot(*best[held].values(), color=GREY, lw=8, alpha=0.5, zorder=1, label=label)
    axes.text(0, 0.55, "No-trade\nband", ha="center", va="center", color="#5b6472")
    axes.set(xlabel="Signal", ylabel="Position chosen", yticks=[-1, 0, 1], ylim=(-1.15, 1.5))
    axes.legend(loc="upper center", ncols=3, fontsize=9, handlelength=1.2, columnspacing=1)
    gain, most = (expected_gain(signal, own, COSTLY["FEE"], COSTLY["SOURCE"]) for own in both)
    return gain / most


def draw_returns(axes, run):
    """Returns the verdict."""
    steps = pd.read_parquet(run / "test/steps.parquet").set_index("timestamp")
    for column, colour, label in (("equity", BLUE, "Learned policy"), ("close", GREY, "The index")):
        axes.plot(steps[column] / steps[column].iloc[0] - 1, color=colour, lw=1.3, label=label)
    axes.xaxis.set(major_locator=YearLocator(), major_formatter=DateFormatter("%Y"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel="Held-out years", ylabel="Return")
    axes.legend(loc="upper left", fontsize=9)
    return json.loads((run / "test/summary.json").read_text())["verdict"]


def photograph(report, picture):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 950})
        page.goto(report.resolve().as_uri())
        page.wait_for_selector(".main-svg")  # a chart has been drawn
        page.screenshot(path=picture)


def main(costly, sp500):
    plt.rc("axes.spines", top=False, right=False)
    plt.rc("axes", titlelocation="left", titlesize=11)
    plt.rc("legend", frameon=False)
    plt.rc("figure.constrained_layout", use=True)

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.1))
    fraction = draw_band(left, costly)
    left.set_title(f"A known market with fees: {fraction:.0%} of the optimal gain")
    right.set_title(f"The S&P 500: “{draw_returns(right, sp500).rstrip('.')}”")
    figure.savefig(DOCS / "demo.png", dpi=140)

    figure, axes = plt.subplots(figsize=(6, 3))
    draw_band(axes, costly)
    figure.savefig(DOCS / "band.png", dpi=110)

    photograph(sp500 / "test/report.html", DOCS / "report.png")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
