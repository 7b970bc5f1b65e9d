"""`lightning-wgt fit`: LightningCLI, with the ready configs by name."""

import json
from typing import NoReturn

import lightning as L
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_wgt.cli.config_files import read_config
from lightning_wgt.errors import UsageError


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(f"{' '.join(message.split())} See `lightning-wgt fit --help`.")


def run(words: list[str]) -> None:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    for position, word in enumerate(words[:-1]):
        if word in ("--config", "-c"):
            words[position + 1] = json.dumps(read_config(words[position + 1]), default=str)
    try:
        LightningCLI(
            L.LightningModule, L.LightningDataModule, subclass_mode_model=True, subclass_mode_data=True, args=words,
            parser_class=_Parser,
        )  # fmt: skip
    except ValueError as error:
        # jsonargparse wraps what a constructor raises.
        if not isinstance(error, UsageError) and isinstance(error.__cause__, UsageError):
            raise error.__cause__ from None
        raise
