"""Class names as sources write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from lightning_wgt.errors import UsageError

Label = str | tuple[str, ...]
"""A class's name, or in multi-label data the names of all that an image has."""
MISSING = {"na", "n/a", "nan", "null", "<na>", "?"}
"""What R, pandas, databases and people write for no value. "None" may be a grade, so it is not among them."""


class RowError(Exception):
    """Its arguments are what to show of the row, and the cause with its cure."""


def names_in(label: Label) -> Sequence[str]:
    return [label] if isinstance(label, str) else label


def class_name(text: str) -> str:
    """One spelling of a name, whichever way the file system composes its accents."""
    return unicodedata.normalize("NFC", text)


@lru_cache(2**12)
def spelling_key(text: str) -> str:
    """The same key for all ways in which people and spreadsheets write a value: Cat and cat, or 7, 007 and 7.0."""
    text = " ".join(unicodedata.normalize("NFKC", text).split()).rstrip(".") or text
    whole = re.fullmatch(r"0*(\d+?)(?:[.,]0{1,2})?", text)
    return whole[1] if whole else text.casefold()


def class_named(name: str, classes: Sequence[str], flag: str) -> str:
    if (found := next((own for own in classes if spelling_key(own) == spelling_key(name)), None)) is None:
        raise UsageError(f"{flag} names {name!r}, and the classes are {', '.join(classes[:20])}.")
    return found


def tidied(cell: str) -> str:
    return class_name(" ".join(cell.split()))


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Distinct names, sorted so that 2 comes before 10 and letter case does not matter."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if position % 2 else part for position, part in enumerate(parts)], name

    return sorted(set(names), key=key)
