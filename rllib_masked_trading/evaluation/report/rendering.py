"""The templates' one environment, in which every value is escaped."""

from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.report import charts, labels


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    figures = ("percent", "share", "number", "signed", "amount", "price", "p_value")
    for name in (*figures, "setting", "period", "count"):
        environment.filters[name] = getattr(wording, name)
    environment.filters.update(label=labels.label, value_of=labels.value_of)
    environment.filters["metric"] = labels.METRICS.get
    environment.globals.update(asset=_asset, colour=charts.colour)
    return environment


def _asset(name: str) -> Markup:
    """A style sheet or a script, to go inside the page."""
    if name == "plotly":
        from plotly.offline import get_plotlyjs

        return Markup(get_plotlyjs())
    return Markup(resources.files(__package__).joinpath(name).read_text("utf-8"))
