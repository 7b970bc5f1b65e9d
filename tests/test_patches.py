import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from support import Net, trainer
from torchmetrics import MeanMetric

from lightning_wgt import WGTStrategy
from lightning_wgt.patches import PATCHES, patched

SOURCE = "".join(
    file.read_text() for file in (Path(__file__).parents[1] / "plugin").rglob("*.py") if file.name != "patches.py"
)


def test_every_line_of_the_table_names_something_that_exists_and_is_used():
    fitting = trainer(strategy=WGTStrategy())
    loop, strategy = fitting.fit_loop.epoch_loop, fitting.strategy
    connectors = [fitting._signal_connector, fitting._checkpoint_connector, fitting._accelerator_connector]
    owners = [
        fitting,
        fitting.fit_loop,
        loop,
        strategy,
        strategy._tracking,
        fitting.state,
        *connectors,
        ModelCheckpoint(),
        OnExceptionCheckpoint("."),
        Net(),
        MeanMetric(),
    ]
    by_class = {kind.__name__: owner for owner in owners for kind in type(owner).__mro__}
    by_class |= {"distributed": torch.distributed, "functional": torch.nn.functional}
    for name in PATCHES:
        kind, _, attribute = name.partition(".")
        assert hasattr(by_class[kind], attribute), name
        assert re.search(rf'"({kind}\.)?{attribute}"', SOURCE), name


def test_a_patch_needs_a_line_in_the_table():
    with pytest.raises(AssertionError, match="needs a line"), patched(Net(), "LightningModule.forward", None):
        pass
