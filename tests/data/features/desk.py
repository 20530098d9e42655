"""Features as users write them, honest and not."""

import numpy as np


def score(bars, span=20):
    close = bars["close"].rolling(span)
    return (bars["close"] - close.mean()) / close.std()


def scribbles(bars):
    bars.loc[:, "close"] = bars["close"] * 2
    return (bars["close"] / bars["open"]).to_numpy()


def centred(bars):
    return bars["close"] / bars["close"].rolling(5, center=True, min_periods=1).mean()


def tomorrow(bars):
    return bars["close"].pct_change().shift(-1)


def whole_sample(bars):
    return (bars["close"] - bars["close"].mean()) / bars["close"].std()


def rare_warning(bars):
    return bars["close"].pct_change().shift(-1) < -0.03


def days_high(bars):
    return bars["close"] / bars.groupby(bars["timestamp"].dt.date)["high"].transform("max")


def never_forgets(bars):
    return bars["close"] / bars["close"].ewm(span=20).mean()


def long_ago(bars):
    return bars["close"].pct_change(1500).fillna(0)


def running(bars):
    return bars["volume"].cumsum()


def one_number(bars):
    return bars["close"].iloc[-1]


def misspelt(bars):
    return bars["Close"]


def fragile(bars):
    return np.log(bars["volume"])
