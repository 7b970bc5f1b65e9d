"""The sum of clipped gradients of one real private step, before its noise, and the same by hand."""

import copy
import warnings

import pytest
import torch
from support import Net, trainer
from torch.utils.data import DataLoader

from lightning_wgt.callbacks import DPSGD
from lightning_wgt.privacy.mechanisms import Mechanism


def stepping(loss, network=None, **hooks):
    """A module whose step returns `loss(module, *batch)`."""
    return type("Custom", (Net,), {"training_step": lambda self, batch, batch_idx: loss(self, *batch), **hooks})(
        network
    )


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def clipped_sum(
    module, records, bound, *, groups=None, step=0, seed=0, collate=None, callbacks=(), planned_for=0, trainer=trainer,
    **options,
):  # fmt: skip
    """Every unit is in every sample, and the weights do not move. The sum is that of the step numbered `step`."""
    module, found = copy.deepcopy(module), []
    module.make_optimizer = lambda parameters: torch.optim.SGD(parameters, 0.0)
    units = planned_for or len(records if groups is None else set(groups))
    private = DPSGD(8.0, max_grad_norm=bound, insecure_seed=seed, groups=groups, public_size=units)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mechanism, "_noised", lambda _, value, *__: found.append(value.cpu().double()) or value.float())
        fitting = trainer(max_steps=step + 1, callbacks=[private, *callbacks], **options)
        fitting.fit(module, DataLoader(records, units, collate_fn=collate))
    if planned_for:  # The weights' own gradients may have only 16 bits.
        return found[-1]
    return units * torch.cat([parameter.grad.flatten() for parameter in trained(module)]).double()


def gradients_by_hand(module, batches):
    rows = []
    for batch in batches:
        parts = torch.autograd.grad(module.training_step(batch, 0), trained(module), materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in parts]).double())
    return torch.stack(rows)


def clipped_by_hand(rows, bound):
    return (bound / rows.norm(dim=1)).clamp(max=1) @ rows


def with_notices(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*args, **kwargs), " ".join(str(warning.message) for warning in caught)
