"""DP-SGD during one fit. The Trainer is only used, never imported."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lightning_wgt import _peers
from lightning_wgt._patching import replaced
from lightning_wgt.dpsgd import sampling, trainer_checks
from lightning_wgt.dpsgd.account import Account
from lightning_wgt.dpsgd.buffers import BufferGuard, statistics_held
from lightning_wgt.dpsgd.per_sample import Recording
from lightning_wgt.dpsgd.plan import Sampling
from lightning_wgt.dpsgd.probe import Findings
from lightning_wgt.dpsgd.rehearsal import Moment, rehearse, variances_to_hold
from lightning_wgt.dpsgd.step import PrivateStep, set_gradients
from lightning_wgt.dpsgd.switches import Switches
from lightning_wgt.errors import BudgetExceededError, UsageError, notify
from lightning_wgt.privacy.noise import NoiseSource


class PrivateFit:
    """`session` undoes every change to the Trainer and the module when it closes."""

    def __init__(
        self, trainer: Any, account: Account, noise: NoiseSource, session: ExitStack, *, all_reduces: bool
    ) -> None:
        self._shares_data = False
        self._trainer, self._account, self._noise, self._session = trainer, account, noise, session
        self._all_reduces = all_reduces
        self._recording: Recording | None = None
        self._penalised: set[str] = set()
        self._switches = Switches(trainer)
        self._filler: Any = None
        session.callback(self.end_batch)
        strategy = trainer.strategy
        wrappers: dict[str, Callable[..., Any]] = {
            "process_dataloader": self._poisson,
            "batch_to_device": self._transfer,
            "training_step": self._forward,
        }
        # Buffers leave with checkpoints, and under WGT with every average.
        wrappers |= {
            name: self._if_buffers_hold
            for name in ("lightning_module_state_dict", "_use_average")
            if hasattr(strategy, name)
        }
        for name, wrapper in wrappers.items():
            session.enter_context(replaced(strategy, name, partial(wrapper, getattr(strategy, name))))

    @property
    def has_sites(self) -> bool:
        """Hosts always count as sites: checking that they hold the same records would itself send something of them."""
        return self._trainer.num_nodes > 1 or (self._trainer.world_size > 1 and not self._shares_data)

    def prepare(self) -> None:
        trainer = self._trainer
        trainer.strategy.model = trainer.lightning_module  # DistributedDataParallel would all-reduce raw gradients.
        if held := self._session.enter_context(statistics_held(trainer.lightning_module)):
            notify(
                f"DPSGD holds the statistics of {len(held)} BatchNorm layers fixed, such as {held[0]}, because they "
                "would learn from private data. When training from scratch, GroupNorm does better."
            )
        trainer.fit_loop.setup_data()

    def start(self) -> None:
        trainer = self._trainer
        steps = trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise UsageError("DPSGD must know the length of the run to set its noise. Set max_epochs or max_steps.")
        trainer_checks.check_optimizers(trainer)
        with _peers.failing_together():
            variances = {} if trainer.global_step else variances_to_hold(trainer, self._loader)
            self._hold(variances)
            late = rehearse(trainer, self._loader, self._trained(), Moment.END)
            changing = self._rehearse(Moment.START).changing + late.changing
        shared = _peers.broadcast_value(variances)  # Hosts round differently.
        self._hold(dict.fromkeys(variances, 1.0) | shared)
        if shared:
            notify("The input would die out in this network, so DPSGD set BatchNorm's variances from made-up records.")
        averaged = trainer_checks.has_callback(trainer, "WeightAveraging")
        self._buffers = BufferGuard(trainer.lightning_module, changing, averaged=averaged)
        if trainer.global_step and not self._account.has_begun:
            notify("The checkpoint was trained without DPSGD. ε covers only the steps from here on.")
            steps = max(steps - trainer.global_step, 1)
        adopted = self.has_sites and self._account.adopt_an_abandoned_run(
            trainer.global_rank, self._sampling, int(steps)
        )
        with _peers.failing_together():
            self._plan, ledger = self._account.open(trainer.global_rank, self._sampling, int(steps))
        if self.has_sites:
            self._account.mark_unfinished(self._session)
        self._step = PrivateStep(self._plan, ledger, self._noise)
        self._steps_left = min(_peers.gather_values(self._plan.steps - self._account.steps_taken))
        if self._steps_left <= 0 and not trainer.global_step:
            if adopted:  # It stays marked as unfinished, or the next automatic restart would spend anew.
                raise BudgetExceededError(
                    "The run that died had spent its budget. Resume it from a checkpoint, or choose another "
                    "DPSGD(ledger_dir=...) for a new run, whose ε adds to it."
                )
            self._account.mark_finished()
            raise BudgetExceededError(
                "This DPSGD has spent its budget. Another run needs a new one, and their ε add up."
            )
        self._stop_at_the_budget(trainer.global_step)
        self._session.enter_context(trainer.optimizers[0].register_step_pre_hook(_hide_the_loss))

    def _hold(self, variances: dict[str, float]) -> None:
        for name, variance in variances.items():
            self._trainer.lightning_module.get_submodule(name).running_var.fill_(variance)

    def clip(self) -> None:
        assert self._recording is not None
        scale = self._trainer.accumulate_grad_batches * (self._recording.size if self._loss_is_mean else 1)
        self._step.add(self._recording, self._loader.current, scale)
        self._recording.close()

    def add_noise(self) -> None:
        if self._sampling != self._plan.sampling or self._steps_left <= 0:
            raise BudgetExceededError("This step was not planned for: the data changed size, or the budget is spent.")
        self.check_buffers()
        parameters = self._trained()
        gradient = self._step.release(parameters)
        if self._all_reduces:
            torch.distributed.all_reduce(gradient.div_(self._trainer.world_size))
        set_gradients(parameters, gradient)
        self._steps_left -= 1
        self._stop_at_the_budget(self._trainer.global_step + 1)

    def end_batch(self) -> None:
        if self._recording is not None:
            self._recording.close()
        self._recording = None

    def check_buffers(self) -> None:
        if hasattr(self, "_buffers"):
            self._buffers.check()

    def _if_buffers_hold(self, proceed: Callable[[], Any]) -> Any:
        self.check_buffers()
        return proceed()

    def _poisson(self, process: Callable[[Any], Any], loader: Any) -> Any:
        trainer = self._trainer
        if not trainer.training:
            return process(loader)
        with _peers.failing_together():
            dataset, batch_size = sampling.records_and_batch_size(loader)
        self._shares_data = sampling.shards(loader)
        sizes = _peers.gather_values(len(dataset))  # type: ignore[arg-type]
        sampling.check_sites(sizes, shared=self._shares_data)
        pieces, records = trainer.accumulate_grad_batches, sizes[trainer.global_rank]
        self._sampling = Sampling(
            records, min(1.0, batch_size * pieces / records), trainer.world_size if self._shares_data else 1
        )
        steps = math.ceil(max(sizes) / (batch_size * pieces * self._sampling.samplers))
        self._loader = sampling.PoissonLoader(loader, dataset, self._sampling.rate, steps, pieces, self._noise)
        self._loader.filler = self._loader.filler if self._filler is None else self._filler
        return process(self._loader)

    def _transfer(self, transfer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = transfer(*args, **kwargs)
        if self._trainer.training:
            self._batch_as_probed = _versions(batch)
        return batch

    def _forward(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if self._recording is not None:
            raise UsageError(
                "DPSGD needs one forward and backward pass for each batch. Use an optimiser that takes one."
            )
        if _versions(batch) != self._batch_as_probed:
            raise UsageError(
                "A hook changed the batch in on_train_batch_start, where DPSGD cannot check it for mixup. "
                "Do that in on_after_batch_transfer or in training_step."
            )
        if self._switches.moved():  # Only here have all the hooks before this step run.
            self._rehearse(Moment.NOW)
        self._recording = Recording(self._trainer.lightning_module, self._trained(), max(self._loader.current.size, 1))
        output = training_step(batch, *args)
        if output is None:
            raise UsageError("DPSGD needs a loss for every batch: skipping one would depend on its records.")
        return output

    def _rehearse(self, moment: Moment) -> Findings:
        findings = rehearse(self._trainer, self._loader, self._trained(), moment, again=self._filler is not None)
        self._loss_is_mean = findings.loss_is_mean
        self._filler = self._loader.filler = findings.filler
        if set(findings.penalised) - self._penalised:
            self._penalised.update(findings.penalised)
            notify(
                f"The loss has a penalty term on {findings.penalised[0]} that belongs to no record, and DPSGD leaves "
                "it out. Use the optimiser's weight_decay."
            )
        return findings

    def _stop_at_the_budget(self, steps_taken: int) -> None:
        trainer = self._trainer
        if self._steps_left <= 0 and steps_taken < trainer.estimated_stepping_batches:
            notify(f"DPSGD stops training after step {steps_taken}, because its budget is spent.")
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _trained(self) -> list[torch.Tensor]:
        return [p for group in self._trainer.optimizers[0].param_groups for p in group["params"] if p.requires_grad]


def _versions(batch: Any) -> list[tuple[int, int]]:
    return [(id(leaf), leaf._version) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


def _hide_the_loss(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Some optimisers set their step size from the loss, which has no noise."""
    closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

    def without_result() -> None:
        closure()

    return (args[:1], {**kwargs, "closure": without_result}) if callable(closure) else None
