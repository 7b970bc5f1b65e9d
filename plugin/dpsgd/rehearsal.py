"""Running the probe on a copy of a Lightning module, through the same hooks that a real batch passes."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from lightning_wgt._copying import copy_of
from lightning_wgt._patching import replaced
from lightning_wgt.dpsgd.probe import Findings, Probe
from lightning_wgt.dpsgd.sampling import PoissonLoader
from lightning_wgt.errors import UsageError


class _AtTheEnd:
    """The Trainer as it will look at the last step, for modules that switch mixup on late."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.global_step = int(trainer.estimated_stepping_batches) - 1
        self.current_epoch = self.global_step // math.ceil(
            trainer.num_training_batches / trainer.accumulate_grad_batches
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def rehearse(trainer: Any, loader: PoissonLoader, trained: list[torch.Tensor], *, at_the_end: bool = False) -> Findings:
    module = trainer.lightning_module
    wanted = set(trained)
    names = [name for name, parameter in module.named_parameters() if parameter in wanted]
    if len(names) < len(wanted):
        raise UsageError("The optimiser holds a tensor that is not a parameter of the module. Register it there.")
    try:
        twin = copy_of(module)
    except Exception as error:
        raise UsageError(
            f"DPSGD checks a copy of the module before training, and copying it failed: {error!r}."
        ) from error
    twin.trainer = _AtTheEnd(trainer) if at_the_end else trainer
    vars(twin).update(log=lambda *_, **__: None, log_dict=lambda *_, **__: None)
    wants_index = len(inspect.signature(twin.training_step).parameters) > 1

    def loss(records: list[Any], trial: int) -> torch.Tensor:
        index = max(trainer.num_training_batches - 1 - trial, 0) if at_the_end else trial
        batch = trainer.precision_plugin.convert_input(loader.collate(copy.deepcopy(records)))
        batch = twin._apply_batch_transfer_handler(twin._on_before_batch_transfer(batch), twin.device)
        twin.on_train_batch_start(batch, index)
        output = twin.training_step(batch, index) if wants_index else twin.training_step(batch)
        return output["loss"] if isinstance(output, Mapping) else output

    with replaced(trainer.strategy, "_lightning_module", twin):  # Lightning calls the batch hooks through it.
        return Probe(twin, names, loader.template, loss).run()
