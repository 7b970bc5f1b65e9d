"""`compare` as a function. Its keywords are parsed like the keys of a config."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from lightning_wgt.cli import arguments, commands
from lightning_wgt.errors import UsageError
from lightning_wgt.peers.group import launched_as_later_rank
from lightning_wgt.randomness import global_generators_put_back


def compare(
    model: str | Callable[[], Any] | None = None,
    data: Any = None,
    *,
    epsilon: float | list[float] | None = None,
    out: str | os.PathLike[str] | None = None,
    trainer: Mapping[str, Any] | None = None,
    groups: Any = None,
    **flags: Any,
) -> dict[str, Any]:
    """Train one model in each arm, attack it, and write what `lightning-wgt compare` writes.

    Args:
        model: A name as for `--model`, or a function that makes a new `LightningModule`, such as its class.
        data: Anything that `read_images` reads, or a `LightningDataModule`.
        epsilon: The budget of each private arm, or several. It is required, unless a `config` has it.
        out: The folder to write. It is required too.
        trainer: Arguments for every arm's `Trainer`, such as `max_epochs` and `callbacks`.
        groups: The patient of each record of the training data.
        **flags: Any flag of the command, with `_` for `-`, such as `arms=["nonprivate", "dpsgd"]`.

    Returns:
        The content of `results.json`. A `dry_run` prints its lines, and returns them under that key.
    """
    if launched_as_later_rank() or os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("compare starts its own ranks, as many as devices= says. Call it from a single process.")
    if not isinstance(trainer, Mapping | None):
        raise UsageError(f"trainer must be a dict of a Trainer's arguments, not a {type(trainer).__name__}.")
    objects = {"model": model, "data": os.fspath(data) if isinstance(data, os.PathLike) else data}
    objects |= {"trainer": trainer, "groups": groups, "datamodule": flags.pop("datamodule", None)}
    parsed = arguments.of_keywords("compare", {"epsilon": epsilon, "out": out, **flags})
    vars(parsed).update({name: value for name, value in objects.items() if value is not None})
    environment = dict(os.environ)
    try:
        with global_generators_put_back():
            settings = commands.settings_of(parsed)
            if settings.dry_run:
                return {"dry_run": commands.dry_run(settings)}
            from lightning_wgt.comparison import pipeline

            return dict(json.loads(json.dumps(pipeline.compare(settings)[0])))
    finally:  # The arms set seeds, which Lightning would carry into the user's next Trainer.
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            os.environ.pop(name, None)
            os.environ.update({name: environment[name]} if name in environment else {})
