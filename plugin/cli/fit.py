"""`lightning-wgt fit`: LightningCLI, with the ready configs by name."""

import json
from typing import Any, NoReturn

import lightning as L
import torch
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_wgt.cli.config_files import read_config
from lightning_wgt.errors import UsageError
from lightning_wgt.shared_gpus import SharedGPUs
from lightning_wgt.wgt.strategy.strategy import WGTStrategy


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(f"{' '.join(message.split())} See `lightning-wgt fit --help`.")


class _CLI(LightningCLI):
    def instantiate_trainer(self, **options: Any) -> L.Trainer:
        """The ready configs have two ranks, which must also run where there is one GPU."""
        given = self._get(self.config_init, "trainer")
        is_simulated = (given.strategy, given.accelerator, given.num_nodes) == ("wgt", "auto", 1)
        if is_simulated and str(given.devices).isdecimal() and 0 < torch.cuda.device_count() < int(given.devices):
            options |= {"accelerator": SharedGPUs(), "strategy": WGTStrategy(process_group_backend="gloo")}
        return super().instantiate_trainer(**options)


def run(words: list[str]) -> None:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    for position, word in enumerate(words[:-1]):
        if word in ("--config", "-c"):
            words[position + 1] = json.dumps(read_config(words[position + 1]), default=str)
    try:
        _CLI(
            L.LightningModule, L.LightningDataModule, subclass_mode_model=True, subclass_mode_data=True, args=words,
            parser_class=_Parser,
        )  # fmt: skip
    except ValueError as error:
        # jsonargparse wraps what a constructor raises.
        if not isinstance(error, UsageError) and isinstance(error.__cause__, UsageError):
            raise error.__cause__ from None
        raise
