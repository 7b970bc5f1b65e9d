"""Running the probe on a Lightning module, through the same hooks that a real batch passes."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lightning_wgt._dry_run import dry_run
from lightning_wgt._patching import replaced
from lightning_wgt._randomness import seeded
from lightning_wgt.dpsgd.buffers import new_batch_norms, variances_that_keep_the_signal
from lightning_wgt.dpsgd.probe import Findings, Probe
from lightning_wgt.dpsgd.records import made_up_like
from lightning_wgt.dpsgd.sampling import PoissonLoader
from lightning_wgt.dpsgd.trainer_checks import torchmetrics_unsynced
from lightning_wgt.errors import UsageError

_SAFE_FROM_BATCHES_OF_ONE = 24
_RECORDS_FOR_VARIANCES = 8


class Moment(Enum):
    """The part of the run that a rehearsal stands for. Those for its start and its end are held before it begins."""

    START = auto()
    END = auto()
    NOW = auto()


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
    trainer: Any, loader: PoissonLoader, trained: list[torch.Tensor], moment: Moment, *, again: bool = False
) -> Findings:
    wanted = set(trained)
    names = [name for name, parameter in trainer.lightning_module.named_parameters() if parameter in wanted]
    if len(names) < len(wanted):
        raise UsageError("The optimiser holds a tensor that is not a parameter of the module. Register it there.")

    def run(*, prepared: bool) -> Findings:
        with _on_trial(trainer, loader, moment, prepared=prepared) as (module, loss):
            probe = Probe(
                module, names, loader.template, lambda some, trial: loss(loader.collate(copy.deepcopy(some)), trial)
            )
            return probe.run(with_one_record=loader.expected_size < _SAFE_FROM_BATCHES_OF_ONE, again=again)

    try:
        return run(prepared=False)
    except UsageError as error:
        if moment is Moment.NOW or error.__cause__ is None:
            raise
    return run(prepared=True)  # The step crashed, perhaps for want of what a hook sets up before the first batch.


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
    with _on_trial(trainer, loader, Moment.START) as (module, loss), seeded(0), torch.no_grad():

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
    trainer: Any, loader: PoissonLoader, moment: Moment, *, prepared: bool = False
) -> Iterator[tuple[torch.nn.Module, Callable[[Any, int], torch.Tensor]]]:
    """The module in a dry run, and its loss on a batch in a numbered trial."""

    def loss(batch: Any, trial: int) -> torch.Tensor:
        index = (-1 - trial if moment is Moment.END else first_index + trial) % trainer.num_training_batches
        batch = trainer.precision_plugin.convert_input(batch)
        batch = module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch), module.device)
        call_callbacks("on_train_batch_start", batch, index)
        module.on_train_batch_start(batch, index)
        output = module.training_step(batch, index) if wants_index else module.training_step(batch)
        return output["loss"] if isinstance(output, Mapping) else output

    def call_callbacks(hook: str, *args: Any) -> None:
        for callback in hooked_in:
            with suppress(Exception):  # It may mind being called out of turn. Its hooks on layers still have to pass.
                getattr(callback, hook)(module.trainer, module, *args)

    module = trainer.lightning_module
    first_index = trainer.fit_loop.epoch_loop.batch_idx if moment is Moment.NOW else 0
    with (
        dry_run(
            trainer, loader.dataset, loader.collate, seen_as=_AtTheEnd(trainer) if moment is Moment.END else trainer
        ) as hooked_in,
        _without_peers(trainer.strategy) if moment is Moment.NOW else nullcontext(),
    ):
        for hook in ("on_train_start", "on_train_epoch_start") if prepared else ():
            with seeded(0):
                call_callbacks(hook)
                getattr(module, hook)()
        wants_index = len(inspect.signature(module.training_step).parameters) > 1
        yield module, loss


@contextmanager
def _without_peers(strategy: Any) -> Iterator[None]:
    """A switch may move on one rank alone, so the step's collectives answer as if all ranks held the same batch."""

    def gather(tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        return torch.stack([tensor if sync_grads else tensor.detach()] * strategy.world_size)

    with ExitStack() as stack:
        if strategy.world_size > 1:
            stack.enter_context(torchmetrics_unsynced())
            stack.enter_context(replaced(strategy, "all_gather", gather))
            for name in ("reduce", "reduce_boolean_decision", "broadcast", "barrier"):
                stack.enter_context(replaced(strategy, name, lambda value=None, *_, **__: value))
        yield
