"""The `opacus` arm runs a user's batch hooks outside its steps."""

import own_modules as own
import torch
from support import trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_wgt.comparison.opacus_arm import _Pairs


class ScalesByTheLargestSoFar(own.Linear):
    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.ones(()))

    def on_after_batch_transfer(self, batch, _):
        return batch[0] / self.largest.clamp_(min=batch[0].max()), batch[1]


def test_a_hook_keeps_nothing_of_a_record():
    module, fit = ScalesByTheLargestSoFar(), trainer()
    fit.strategy.connect(module)
    images = torch.tensor([100.0, 0.5]).view(2, 1, 1, 1).expand(2, 1, 12, 12)
    pairs = _Pairs(DataLoader(TensorDataset(images, torch.tensor([0, 1]))), fit)
    assert [float(pairs[index][0].max()) for index in (0, 1)] == [1, 0.5]
    assert module.largest == 1
