"""Registering the strategy when Lightning is imported, so that importing this package need not import Lightning."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_PUBLIC = "lightning_wgt._public"


def load_with_lightning() -> None:
    """Import the public names as soon as Lightning has been imported, which may be now."""
    if "lightning" in sys.modules:
        importlib.import_module(_PUBLIC)
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    """Finds modules in the usual way, and adds a step to their loaders.

    One of our own modules may be what imports Lightning. The public names need that module, so they wait for its end.
    """

    def __init__(self) -> None:
        self._is_searching, self._unfinished = False, 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_searching or not (name == "lightning" or name.startswith("lightning_wgt.")):
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_go_on(module: ModuleType) -> None:
            self._unfinished += 1
            try:
                load(module)
            finally:
                self._unfinished -= 1
            if not self._unfinished and "lightning" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                importlib.import_module(_PUBLIC)

        spec.loader.exec_module = load_and_go_on
        return spec
