"""Filling a page's template. Whatever is put in is escaped, so a class's name stays text."""

import base64
from typing import Any

import jinja2


def rendered(package: str, name: str, **values: Any) -> str:
    """The template `name` lies in `package`, and may import those that lie here."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(own, ".") for own in (package, "lightning_wgt.pages")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=number, png=lambda content: "data:image/png;base64," + base64.b64encode(content).decode()
    )
    return environment.get_template(name).render(**values)


def number(value: float | None, digits: int = 1) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def shortened(name: str, most: int) -> str:
    """Long names often differ only at their end, so that is kept."""
    return name if len(name) <= most else f"{name[: most - 9]}…{name[-8:]}"
