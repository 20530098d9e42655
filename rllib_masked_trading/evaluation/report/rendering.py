"""The templates' one environment, in which every value is escaped."""

import base64
import inspect
from functools import cache
from importlib import resources

import jinja2
from markupsafe import Markup

from rllib_masked_trading.evaluation import labels, wording
from rllib_masked_trading.evaluation.report import charts, messages
from rllib_masked_trading.evaluation.report.packing import packed


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": packed}
    environment.filters.update(inspect.getmembers(wording, inspect.isfunction))
    environment.filters.update(
        label=labels.label,
        value_of=labels.value_of,
        metric=labels.METRICS.get,
        without_folders=messages.without_folders,
        warnings=messages.warnings,
        notes=messages.notes,
    )
    environment.globals.update(asset=_asset, colour=charts.colour, COLUMNS=wording.COLUMNS)
    return environment


def _asset(name: str) -> Markup:
    """A file of this package, to go inside the page. The browser inflates a compressed one."""
    data = resources.files(__package__).joinpath(name).read_bytes()
    return Markup((base64.b64encode(data) if name.endswith(".gz") else data).decode())
