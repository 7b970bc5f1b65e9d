"""`lightning-wgt synthesize`."""

import shutil
from argparse import Namespace
from typing import Any

import torch

from lightning_wgt.data.options import ReadOptions
from lightning_wgt.data.reading import Reader, require_classes
from lightning_wgt.errors import UsageError
from lightning_wgt.evolution.generators import Diffusion, Generator, Glyphs, Pool, Warp
from lightning_wgt.evolution.method import Method
from lightning_wgt.evolution.release import require_room_for_release
from lightning_wgt.evolution.synthesis import Job
from lightning_wgt.privacy.events import Budget


def read_options(options: Namespace, *, labelled: bool = True) -> ReadOptions:
    return ReadOptions.checked(options.size, options.channels, options.classes, options.intensity_range, labelled)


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


def run(options: Namespace) -> None:
    try:
        device = torch.empty(0, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"Cannot use the device {options.device!r}. Use cpu, or cuda where there is a GPU.") from error
    job = Job(Budget(options.epsilon, options.delta), Method.of(method_options(options)), device=device)
    out = options.out.resolve()
    require_room_for_release(out, create=False)
    images = Reader(options.data, read_options(options, labelled=not options.unlabelled)).read("train")
    if not options.unlabelled:
        require_classes(images)
    # The work folder lies beside --out, which must hold nothing private. It lets a killed run go on without
    # spending again.
    work = out.with_name(f"{out.name}.private-work")
    release = job.run(images, work, before_spending=lambda: require_room_for_release(out))
    release.save(out)
    shutil.rmtree(work, ignore_errors=True)
    print(f"Wrote {len(release)} synthetic images to {options.out}.\n{release.statement}")
