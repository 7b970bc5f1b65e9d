"""Making a user's objects from class paths and their arguments, as LightningCLI has them.

Importing a class path runs code. So only a command line, a config or a call may name one, and no stored file does.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning_wgt.errors import UsageError

SECTIONS = ("model", "datamodule", "trainer")
_KEYS = {"class_path", "init_args", "dict_kwargs"}


def resolved(flags: dict[str, Any]) -> dict[str, Any]:
    """The settings of a comparison. `flags` has the arguments of each of the `SECTIONS` under `arguments`."""
    arguments, found = flags.get("arguments", {}), dict(flags)
    if _is_a_class_path(model := flags["model"]):
        _imported(model)
        found["model"] = partial(made, model, arguments.get("model", {}))
    elif arguments.get("model"):
        raise UsageError(f"Only a class path takes arguments, and the model {model!r} is none. Use --recipes.")
    if (data := flags.get("datamodule")) is not None:
        found["data"] = made(data, arguments.get("datamodule", {})) if isinstance(data, str) else data
        if not isinstance(found["data"], _imported("lightning.LightningDataModule")):
            raise UsageError(f"--datamodule must be a LightningDataModule, not a {type(found['data']).__name__}.")
    elif arguments.get("datamodule"):
        raise UsageError("The data module has arguments, but no class. Name one with --datamodule.")
    if given := arguments.get("trainer"):
        parsed = _parsed(_imported("lightning.Trainer"), given, "the trainer")
        found["trainer"] = {name: parsed[name] for name in given} | dict(flags.get("trainer") or {})
    return found | {"trainer": dict(found.get("trainer") or {})}


def split(section: Any) -> tuple[str | None, dict[str, Any]]:
    """The class path in a config's section, if it has one, and the arguments."""
    if not isinstance(section, Mapping):
        raise UsageError(f"In the config: {section!r} must be lines of the form `name: value`.")
    if not section.keys() & _KEYS:
        return None, dict(section)
    if stray := sorted(map(str, section.keys() - _KEYS)):
        raise UsageError(f"In the config: {stray[0]} stands beside class_path. Put it under init_args.")
    return section.get("class_path"), {**(section.get("init_args") or {}), **(section.get("dict_kwargs") or {})}


def made(path: str, arguments: dict[str, Any]) -> Any:
    target = _imported(path)
    try:
        return target(**_parsed(target, arguments, path))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Making {path} failed with {error!r}.") from error


def _is_a_class_path(model: Any) -> bool:
    """timm's names have a dot too, before the tag of their weights."""
    if not isinstance(model, str) or not re.fullmatch(r"\w+(\.\w+)*[.:]\w+", model):
        return False
    import timm

    return model.rpartition(".")[2][0].isupper() or not timm.is_model(model)


def _imported(path: str) -> Any:
    module, _, name = path.replace(":", ".").rpartition(".")
    if str(Path.cwd()) not in sys.path:  # Python looks there for `python -m`, but not for an installed command.
        sys.path.append(str(Path.cwd()))
    try:
        target = getattr(importlib.import_module(module), name)
    except Exception as error:  # The user's file may raise anything.
        raise UsageError(
            f"Cannot import {path}: {error!r}. A class path such as mine.Net names a class in mine.py, which must be "
            "in the working folder or installed."
        ) from error
    if not callable(target):
        raise UsageError(f"{path} is a {type(target).__name__}. Name a class, or a function that makes the object.")
    return target


def _parsed(target: Any, arguments: dict[str, Any], name: str) -> dict[str, Any]:
    """The given arguments in the types that `target` declares. A class path among them becomes an object."""
    from jsonargparse import ArgumentError, ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    add: Any = parser.add_class_arguments if inspect.isclass(target) else parser.add_function_arguments
    declared = add(target, fail_untyped=False, **{"instantiate": False} if inspect.isclass(target) else {})
    takes_any = any(own.kind == own.VAR_KEYWORD for own in inspect.signature(target).parameters.values())
    others = {key: value for key, value in arguments.items() if key not in declared}
    if others and not takes_any:
        raise UsageError(f"The class of {name} has no argument {next(iter(others))!r}. It has {', '.join(declared)}.")
    try:
        config = parser.parse_object({key: value for key, value in arguments.items() if key in declared})
        objects = parser.instantiate(config)
    except (ArgumentError, TypeError, ValueError) as error:
        raise UsageError(f"The arguments of {name} do not fit: {' '.join(str(error).split())}") from error
    return others | {key: objects[key] for key in arguments if key in declared}
