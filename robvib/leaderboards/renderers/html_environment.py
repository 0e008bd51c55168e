"""The Jinja environment of the HTML pages, which extend `templates/base.html`."""

from functools import cache

lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from robvib.leaderboards.renderers.compact import describe_constant_columns
from robvib.leaderboards.renderers.html_tables import arrange_table
from robvib.leaderboards.tables.model import CURVE_ONLY_NOTE
from robvib.records.flags import UNRANKED_FLAGS, explain_flag


def _capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


@cache
def get_environment() -> Environment:
    """All values are escaped. `templates/tables.html` has the macros for tables and flags."""
    environment = Environment(
        loader=PackageLoader("robvib.leaderboards"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters.update(
        arrange_table=arrange_table,
        describe_constant_columns=describe_constant_columns,
        capitalize_first=_capitalize_first,
        explain_flag=explain_flag,
    )
    environment.globals.update(UNRANKED_FLAGS=UNRANKED_FLAGS, CURVE_ONLY_NOTE=CURVE_ONLY_NOTE)
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False, "separators": (",", ":")}
    return environment
