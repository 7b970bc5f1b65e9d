"""Two changes to how modules are imported: one for a fast start, and one for files that earlier releases saved."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def after_import(trigger: str, follower: str) -> None:
    """Import the module `follower` as soon as `trigger` has been imported, which may be now."""
    if trigger in sys.modules:
        importlib.import_module(follower)
    else:
        sys.meta_path.insert(0, _Finder(trigger, follower))


class _Finder:
    """Finds `trigger` in the usual way, and adds a step to its loader."""

    def __init__(self, trigger: str, follower: str) -> None:
        self._trigger, self._follower, self._is_searching = trigger, follower, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._trigger or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        load = spec.loader.exec_module

        def load_both(module: ModuleType) -> None:
            load(module)
            importlib.import_module(self._follower)

        spec.loader.exec_module = load_both
        return spec


def keep_importable(find: Callable[[str], Any], *modules: str) -> None:
    """Let each of the `modules`, which no longer exist, answer for its names with `find`."""
    for name in modules:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = find
