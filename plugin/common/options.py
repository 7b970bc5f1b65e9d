"""Settings that are declared once, as the fields of a dataclass from which the command line makes its flags."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Self


def flag(description: str, **parsing: Any) -> dict[str, Any]:
    """Put this in a field's `Annotated` type to give the field a flag. `parsing` goes to `add_argument`."""
    return {"help": description, **parsing}


class Options:
    """The base of such a dataclass."""

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """Pick the fields out of parsed flags or of a function's `locals()`. Those that are absent keep the default."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})  # type: ignore[arg-type]
