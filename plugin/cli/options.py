"""From parsed flags to the library's settings."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.readers.arrays import idx_files
from lightning_wgt.data.readers.folders import would_be_read
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.generators import Diffusion, Generator, Glyphs, Pool, Warp


def read_options(options: Namespace) -> ReadOptions:
    labelled = not getattr(options, "unlabelled", False)
    return ReadOptions.checked(options.size, options.channels, options.classes, options.intensity_range, labelled)


def require_out_apart_from_data(options: Namespace) -> None:
    source, labelled = Path(options.data).expanduser(), read_options(options).labelled
    with suppress(OSError):  # The reader names what is wrong with the source.
        if options.data and not idx_files(source) and would_be_read(source, options.out, labelled=labelled):
            raise UsageError(
                f"{options.out} lies among the images of {options.data}, so the next run would read it as data. "
                "Choose an --out outside that folder."
            )


def method_options(options: Namespace) -> dict[str, Any]:
    chosen = {name: getattr(options, name) for name in ("votes", "embedder", "rounds", "images")}
    return {"generator": _generator(options.generator), **chosen}


def _generator(text: str) -> Generator:
    kind, _, argument = text.partition(":")
    if kind.lower() in ("warp", "glyphs") and not argument:
        return Warp() if kind.lower() == "warp" else Glyphs()
    if kind.lower() in ("pool", "diffusion") and argument:
        return Pool(argument) if kind.lower() == "pool" else Diffusion(argument)
    raise UsageError(f"--generator must be warp, glyphs, pool:SOURCE or diffusion:MODEL, not {text!r}.")
