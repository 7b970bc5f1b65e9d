"""Checkpoints and saved configs name a class by its module. Those that earlier releases wrote open through this table.

Today a public class is stored under its public name, so moving its file needs no entry here.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

MOVED = {
    "callbacks.dpsgd": "lightning_wgt.callbacks",
    "callbacks.fid": "lightning_wgt.callbacks",
    "callbacks.leakage": "lightning_wgt.callbacks",
    "common.linear_head": "lightning_wgt.models",
    "common.pretrained": "types:SimpleNamespace",
    "dpsgd.reported": "lightning_wgt.dpsgd.ranks_report",
    "evolution.datamodule": "lightning_wgt",
    "evolution.generators": "lightning_wgt",
    "evolution.generators.base": "lightning_wgt",
    "evolution.generators.diffusion": "lightning_wgt",
    "evolution.generators.gaussian": "lightning_wgt",
    "evolution.generators.glyphs": "lightning_wgt",
    "evolution.generators.pool": "lightning_wgt",
    "evolution.generators.warp": "lightning_wgt",
    "evolution.method": "lightning_wgt.synthesis.method",
    "evolution.private.job": "lightning_wgt.synthesis.private.job",
    "evolution.private.synthesize": "lightning_wgt",
    "evolution.release": "lightning_wgt",
    "evolution.release.release": "lightning_wgt",
    "evolution.synthesis": "lightning_wgt",
    "integration.image_datamodule": "lightning_wgt",
    "integration.pe_datamodule": "lightning_wgt",
    "integration.wgt.strategy": "lightning_wgt",
    "integration.wgt.tracking": "lightning_wgt.wgt.strategy.tracking",
    "sites.roster": "lightning_wgt.peers.roster",
    "sites.sites": "lightning_wgt",
    "tracking.decay": "lightning_wgt",
    "tracking.simulator": "lightning_wgt",
    "tracking.strategy": "lightning_wgt",
    "wgt.settings": "lightning_wgt.wgt.options:TrackingOptions",
}
"""For each module of this package that stored files may name, where its classes are now.

A colon gives the new name of a module's one stored class. The internal classes are parts of stored public objects.
"""


def register_moved_modules() -> None:
    for old, new in MOVED.items():
        module = sys.modules[f"lightning_wgt.{old}"] = ModuleType(f"lightning_wgt.{old}")
        vars(module)["__getattr__"] = partial(_found_in, new)


def _found_in(place: str, name: str) -> Any:
    if name.startswith("_"):  # Tools that look through all modules must not set off an import.
        raise AttributeError(name)
    module, _, new_name = place.partition(":")
    return getattr(importlib.import_module(module), new_name or name)
