"""Finding and reading YAML configs."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any, ClassVar

import yaml

from lightning_wgt.data.readers.table import read_text
from lightning_wgt.errors import UsageError

_MOST_BYTES, _MOST_KEYS, _MOST_VALUES = 2**20, 2000, 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key. YAML would silently keep the last of two `epsilon:` lines."""
        keys = [key.value.lower().replace("-", "_") for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is set twice")
        for key, value in node.value:
            if key.value == "classes" and isinstance(value, yaml.SequenceNode):
                for item in filter(lambda item: isinstance(item, yaml.ScalarNode), value.value):
                    item.tag = self.DEFAULT_SCALAR_TAG  # A class may be called `no`.
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-3 as text, and LightningCLI as the number that is meant.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def typed_value(text: str) -> Any:
    """A flag's value, as it would be read in a config."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text


class _TextLoader(_Loader):
    """Leaves values as text for their flags to convert. YAML would read the class `no` as False, and `064` as 52."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_config(name: str, *, as_text: bool = False) -> dict[str, Any]:
    """A file, or the name of a config that comes with the package. `as_text` leaves every value as it was typed."""
    bundled = {
        file.name.removesuffix(".yaml"): file
        for file in files("lightning_wgt.configs").iterdir()
        if file.name.endswith(".yaml")
    }
    file = Path(name) if Path(name).is_file() else bundled.get(name.removesuffix(".yaml"))
    if file is None:
        close = difflib.get_close_matches(name, bundled, 1) or sorted(bundled)
        raise UsageError(f"The config {name!r} is not a file. Check the path, or use a ready one: {', '.join(close)}.")
    try:
        with as_file(file) as path:
            text = read_text(path, _MOST_BYTES).replace("\u00a0", " ").expandtabs(2)
        if text.count(":") > _MOST_KEYS:  # Parsing so many would take seconds.
            raise yaml.YAMLError(f"it passes the limit of {_MOST_KEYS:,} keys")
        content = yaml.load(text, _TextLoader if as_text else _Loader)
        _count_values(content, iter(range(_MOST_VALUES)))
    except UsageError:
        raise
    except (yaml.YAMLError, OSError, RecursionError, ValueError) as error:
        raise UsageError(f"Cannot read the config {name}: {' '.join(str(error).split())}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"The config {name} must hold lines of the form `name: value`.")
    return content


def _count_values(content: Any, allowance: Iterator[int]) -> None:
    """Refuse too many values early, because YAML's aliases let a few lines stand for billions of them."""
    if next(allowance, None) is None:
        raise yaml.YAMLError(f"it expands past the limit of {_MOST_VALUES:,} values")
    for item in content.values() if isinstance(content, dict) else content if isinstance(content, list) else ():
        _count_values(item, allowance)
