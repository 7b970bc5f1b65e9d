"""Finding and reading YAML configs."""

import difflib
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from lightning_wgt.data.manifest import decode_text
from lightning_wgt.errors import UsageError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would keep the last of two `epsilon:` lines without a word."""
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is set twice")
        return super().construct_mapping(node, deep)


def read_config(name: str) -> dict[str, Any]:
    """A file, or the name of a config that comes with the package."""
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
        content = yaml.load(decode_text(file.read_bytes()).replace("\u00a0", " ").expandtabs(2), _Loader)
    except (yaml.YAMLError, OSError) as error:
        raise UsageError(f"Cannot read the config {name}: {' '.join(str(error).split())}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"The config {name} must hold lines of the form `name: value`.")
    return content
