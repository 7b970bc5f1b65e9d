"""Running the probe on a Lightning module, through the same hooks that a real batch passes."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lightning_wgt._dry_run import dry_run
from lightning_wgt._randomness import seeded
from lightning_wgt.dpsgd.buffers import new_batch_norms, variances_that_keep_the_signal
from lightning_wgt.dpsgd.probe import Findings, Probe
from lightning_wgt.dpsgd.records import made_up_like
from lightning_wgt.dpsgd.sampling import PoissonLoader
from lightning_wgt.errors import UsageError

_SAFE_FROM_BATCHES_OF_ONE = 24
_RECORDS_FOR_VARIANCES = 8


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


def rehearse(
    trainer: Any, loader: PoissonLoader, trained: list[torch.Tensor], *, at_the_end: bool = False, again: bool = False
) -> Findings:
    wanted = set(trained)
    names = [name for name, parameter in trainer.lightning_module.named_parameters() if parameter in wanted]
    if len(names) < len(wanted):
        raise UsageError("The optimiser holds a tensor that is not a parameter of the module. Register it there.")
    with _on_trial(trainer, at_the_end=at_the_end) as (module, loss):
        probe = Probe(
            module, names, loader.template, lambda some, trial: loss(loader.collate(copy.deepcopy(some)), trial)
        )
        return probe.run(with_one_record=loader.expected_size < _SAFE_FROM_BATCHES_OF_ONE, again=again)


def switches(trainer: Any) -> tuple[Any, ...]:
    """What a hook may have switched on since the last rehearsal: the epoch, and each flag, amount or optional part."""
    owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
    values = ((name, value) for owner in owners for name, value in vars(owner).items() if not name.startswith("_"))
    return trainer.current_epoch, *(name for name, v in values if (v if isinstance(v, int | float) else v is not None))


def variances_to_hold(trainer: Any, loader: PoissonLoader) -> dict[str, float]:
    """For new BatchNorm layers, if the module needs them. They come from made-up records, and so cost no budget."""
    if not new_batch_norms(trainer.lightning_module):
        return {}
    try:
        batch = loader.collate([copy.deepcopy(loader.template) for _ in range(_RECORDS_FOR_VARIANCES)])
    except Exception:  # The probe does the same next, and says what is wrong.
        return {}
    # The template has one real record's size, and any field that cannot be made up. Neither may reach the variances.
    if not all(map(_is_free_of_the_template, tree_leaves(batch))):
        return {}
    with _on_trial(trainer, at_the_end=False) as (module, loss), seeded(0), torch.no_grad():

        def forward() -> None:
            with suppress(Exception):  # The loss may mind the labels, but it comes after the layers.
                loss(made_up_like(batch, np.random.default_rng(0), 0), 0)

        return variances_that_keep_the_signal(module, forward)


def _is_free_of_the_template(leaf: Any) -> bool:
    """A part of a batch whose values can be made up, and whose shape is that of a stack and not of one record."""
    if isinstance(leaf, torch.Tensor | np.ndarray):
        return leaf.shape[:1] in ((), (_RECORDS_FOR_VARIANCES,))
    return isinstance(leaf, str | int | float)


@contextmanager
def _on_trial(
    trainer: Any, *, at_the_end: bool
) -> Iterator[tuple[torch.nn.Module, Callable[[Any, int], torch.Tensor]]]:
    """The module in a dry run, and its loss on a batch in a numbered trial."""

    def loss(batch: Any, trial: int) -> torch.Tensor:
        index = max(trainer.num_training_batches - 1 - trial, 0) if at_the_end else trial
        batch = trainer.precision_plugin.convert_input(batch)
        batch = module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch), module.device)
        for callback in hooked_in:
            callback.on_train_batch_start(module.trainer, module, batch, index)
        module.on_train_batch_start(batch, index)
        output = module.training_step(batch, index) if wants_index else module.training_step(batch)
        return output["loss"] if isinstance(output, Mapping) else output

    module = trainer.lightning_module
    with dry_run(trainer, _AtTheEnd(trainer) if at_the_end else trainer) as hooked_in:
        wants_index = len(inspect.signature(module.training_step).parameters) > 1
        yield module, loss
