"""The order in which classes and sites are numbered."""

import re
from collections.abc import Iterable


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Distinct names, sorted so that 2 comes before 10 and letter case does not matter."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if position % 2 else part for position, part in enumerate(parts)], name

    return sorted(set(names), key=key)
