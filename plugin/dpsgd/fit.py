"""DP-SGD during one fit. It takes over sampling and the step, and gives the optimiser only noisy gradients."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_wgt.data.objections import require_fit_for_privacy
from lightning_wgt.devices import sent_to
from lightning_wgt.dpsgd import (
    head_statistics,
    loaders,
    module_setup,
    trainer_checks,
)
from lightning_wgt.dpsgd.account import Account
from lightning_wgt.dpsgd.batches import fields_of, map_fields
from lightning_wgt.dpsgd.buffer_guard import BufferGuard
from lightning_wgt.dpsgd.calibrating import Calibration, planned_together
from lightning_wgt.dpsgd.gradients.tracing import mark_private
from lightning_wgt.dpsgd.gradients.units import UnitSteps
from lightning_wgt.dpsgd.measurements import Measurements, failure_explained
from lightning_wgt.dpsgd.module_setup import pretrained_in, stretch_cycles
from lightning_wgt.dpsgd.plan import Sampling, Size, planned_epoch
from lightning_wgt.dpsgd.sampling import PoissonLoader, made_up_batch
from lightning_wgt.dpsgd.step import PrivateStep, set_gradients
from lightning_wgt.dpsgd.trainer_checks import has_own_hooks
from lightning_wgt.errors import BudgetExceededError, UsageError, notify
from lightning_wgt.models.regressor import unset_scales_in
from lightning_wgt.patches import patched
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.statements import COUNTED, notify_inferred
from lightning_wgt.trainers import group_of, run_no_steps
from lightning_wgt.trial import try_a_step
from lightning_wgt.weights import forget_earlier_batches, was_trained
from lightning_wgt.wgt.strategy.strategy import WGTStrategy, sites_in, tracking_of


class PrivateFit:
    """`session` undoes every change to the Trainer and the module when it closes."""

    def __init__(
        self,
        trainer: Any,
        account: Account,
        noise: NoiseSource,
        session: ExitStack,
        patients: NDArray[np.uint64] | None,
    ) -> None:
        self._trainer, self._account, self._noise, self._session = trainer, account, noise, session
        self._sampling_noise = noise.for_purpose(2)
        self._patients, self._ranks, self._sites = patients, group_of(trainer), sites_in(trainer)
        self._group = self._sites or self._ranks
        """Those who each keep a ledger: the sites of a roster, or else the Trainer's ranks."""
        self._shares_data = self._has_spent = self._batch_is_used = False
        self.has_new_checkpoint = False
        # Moving the module to its device would wipe the traces that this goes by.
        self._was_trained = was_trained(module := trainer.lightning_module) or not forget_earlier_batches(module)
        strategy, module_type = trainer.strategy, type(trainer.lightning_module)
        self._training_step = strategy.training_step
        # Lightning would run the batch hooks on the whole batch. They run on each unit, together with the step.
        before_transfer = module_type._on_before_batch_transfer
        session.enter_context(
            patched(
                module_type,
                "LightningModule._on_before_batch_transfer",
                lambda module, batch, *a, **k: batch if self._is_ours else before_transfer(module, batch, *a, **k),
            )
        )
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (strategy, "Strategy.process_dataloader", self._poisson),
            (strategy, "Strategy.batch_to_device", self._transfer),
            (strategy, "Strategy.training_step", self._forward),
            (strategy, "Strategy.lightning_module_state_dict", self._if_buffers_hold),
            (trainer.fit_loop.epoch_loop, "_TrainingEpochLoop.on_advance_end", self._calibrated_first),
            (trainer.fit_loop, "_FitLoop.on_run_end", partial(self._calibrated_first, is_the_end=True)),
        ]
        if not self._sites:  # Their strategy does this for every fit.
            wrappers.append((trainer.fit_loop, "_FitLoop.run", self._even_if_finished))
        if (tracking := tracking_of(trainer)) is not None:
            wrappers.append((tracking, "Tracking.use_average", self._if_buffers_hold))
            tracking.has_summed_gradients, tracking.sends_buffers = account.options.pooled, False
        for owner, name, wrapper in wrappers:
            session.enter_context(patched(owner, name, partial(wrapper, getattr(owner, name.partition(".")[2]))))

    @property
    def has_sites(self) -> bool:
        """Whether the ranks may hold different private data.

        Several hosts always count, because checking that they hold the same records would send something about them.
        """
        return bool(self._sites) or self._trainer.num_nodes > 1 or (self._ranks.size > 1 and not self._shares_data)

    @property
    def _is_ours(self) -> bool:
        """Whether the batch in hand is a Poisson sample. The model summary sends its example the same way."""
        return self._trainer.training and hasattr(self, "_loader") and self._loader.is_handed_out

    def prepare(self) -> None:
        trainer = self._trainer
        trainer.strategy.model = trainer.lightning_module  # DistributedDataParallel would all-reduce raw gradients.
        self._session.enter_context(module_setup.statistics_held(trainer.lightning_module))
        trainer.fit_loop.setup_data()

    def start(self) -> None:
        trainer = self._trainer
        steps = trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise UsageError("DPSGD must know the length of the run to set its noise. Set max_epochs or max_steps.")
        trainer_checks.check_optimizers(trainer)
        if not trainer.global_step:
            if stretch_cycles(trainer, int(steps)):
                notify(f"DPSGD makes OneCycleLR as long as the run that it has planned, which has {steps} steps.")
            module_setup.set_new_variances(trainer.lightning_module)
        self._units = UnitSteps(trainer, self._training_step, self._noise.for_purpose(1), self._loader.expected)
        averaged = trainer_checks.has_callback(trainer, "WeightAveraging")
        self._buffers = BufferGuard(trainer.lightning_module, averaged=averaged)
        if trainer.global_step and not self._account.has_begun:
            notify("The checkpoint was trained without DPSGD. ε covers only the steps from here on.")
            steps = max(steps - trainer.global_step, 1)
            self._account.caveats.add("earlier training")
        notify_inferred(inferred := loaders.inferred_in(self._loader.dataset))
        self._account.caveats |= inferred
        self._account.pretrained = pretrained_in(module := trainer.lightning_module)
        heads = [head for head in head_statistics.heads_in(module) if not head.has_statistics]
        has_learnt = any(head.has_statistics or head.linear.weight.any() for head in head_statistics.heads_in(module))
        if (has_learnt or self._was_trained) and not trainer.global_step and not self._account.has_begun:
            notify("This model has been trained before. ε covers only the steps from here on.")
            self._account.caveats.add("earlier training")
        if len(heads) > 1:
            raise UsageError(f"DPSGD measures the statistics of one LinearHead, but this module has {len(heads)}.")
        balances = self._account.options.balance and not head_statistics.heads_in(module)  # Such a head does it too.
        run = (
            self._group,
            self._sampling,
            int(steps),
            sum(head.linear.weight.numel() for head in heads),
            balances,
            bool(unset_scales_in(module)),
        )
        adopted = self.has_sites and self._account.adopt_an_abandoned_run(*run)
        self._plan, self._ledger = self._account.open(*run, self._plan_the_calibration())
        if self._calibration is not None:
            self._calibration.require_planned(self._plan.calibration_shares)
        if self.has_sites:
            self._account.mark_unfinished(self._session)
        self._step = PrivateStep(self._plan, self._ledger, self._noise)
        self._steps_left = min(self._group.all_gather(self._plan.steps - self._account.steps_taken))
        if self._steps_left <= 0 and not trainer.global_step:
            # It stays marked as unfinished, or the next automatic restart would spend anew.
            if adopted or (self._sites and not self._account.has_finished):
                raise BudgetExceededError(
                    "The run that died had spent its budget. Resume it from a checkpoint, or choose another "
                    "DPSGD(ledger_dir=...) for a new run, whose ε adds to it."
                )
            self._account.mark_finished()
            raise BudgetExceededError(
                "This DPSGD has spent its budget. Another run needs a new one, and their ε add up."
            )
        self._unmeasured, self._is_first_batch = heads if self._plan.head_weights else [], True
        self._stop_at_the_budget(trainer.global_step)
        self._session.enter_context(trainer.optimizers[0].register_step_pre_hook(_hide_the_loss))

    def _plan_the_calibration(self) -> tuple[float, ...]:
        options, sites = self._account.options, self._group.size if self.has_sites else 1
        with self._group.failing_together(private=True):
            self._calibration = Calibration.wanted(self._trainer, options, self._loader.form)
        variance = 1 if options.pooled or (self._shares_data and not self._sites) else sites
        units = self._loader.units if self._sites else self._units_to_measure
        shares, self._calibration_rate = planned_together(
            self._calibration, self._group, options.budget, units, variance
        )
        return shares

    def _even_if_finished(self, run: Callable[[], None]) -> None:
        """Lightning skips a fit that is resumed after its last step, though it may still lack its calibration."""
        run()
        if self._account.owes_a_calibration and not hasattr(self, "_plan"):
            run_no_steps(self._trainer.fit_loop)

    def _calibrated_first(self, proceed: Callable[..., None], *args: Any, is_the_end: bool = False) -> None:
        """After the last planned step, and before the hooks that validate, store and attack the model."""
        if self._calibration is not None and self._account.owes_a_calibration:
            if self._steps_left <= 0:
                self.check_buffers()
                self._measurements().calibrate(self._calibration, self._plan.calibration_shares, self._calibration_rate)
            elif is_the_end:  # More steps would undo it, and it can be paid for only once.
                notify("DPSGD calibrates after its last planned step, and this fit stopped before that.")
        proceed(*args)

    def _before_the_first_batch(self) -> None:
        """By now the module's own hooks have set up whatever its step needs."""
        self._is_first_batch, measurements = False, self._measurements()
        if self._plan.measures_targets and (scales := unset_scales_in(self._trainer.lightning_module)):
            measurements.set_the_range(scales)
        for head in self._unmeasured:
            measurements.set_statistics(head, partial(self._units.inputs_of, head, trained=self._trained()))
        if self._plan.balances:
            self._step.weights = measurements.class_weights()

    def _measurements(self) -> Measurements:
        accounts = self._account, self._ledger, self._noise
        return Measurements(self._trainer, *accounts, self._group, self._loader, self._units_to_measure)

    @property
    def _units_to_measure(self) -> int:
        """Ranks that share one data set would all measure the same, so only the first reads it."""
        return 0 if self._shares_data and self._ranks.rank else self._loader.units

    def clear_gradients(self) -> None:
        """Hooks that run before the noise is added expect gradients, and find zeros."""
        accumulates = self._trainer.accumulate_grad_batches > 1
        if accumulates or has_own_hooks(self._trainer, "on_after_backward", "on_before_optimizer_step"):
            for parameter in self._trained():
                parameter.grad = torch.zeros_like(parameter)

    def release_gradient(self) -> None:
        if self._sampling != self._plan.sampling or self._steps_left <= 0:
            raise BudgetExceededError("This step was not planned for: the data changed size, or the budget is spent.")
        self._buffers.check(waits=not self._has_spent)
        if not self._has_spent:
            self._account.pay_for_the_count()
            # The ledger remembers that all planned steps fit, so it need not run the accountant again for each.
            self._ledger.fits(
                self._plan.event, (self._plan.steps - self._account.steps_taken) * self._sampling.samplers
            )
        if self.has_new_checkpoint:
            self._account.note_a_checkpoint(self._session)
        parameters = self._trained()
        gradient = self._step.release(parameters)
        # WGT exchanges the noisy gradient between its agents in its own way, and a pooled one is a sum already.
        are_agents = isinstance(self._trainer.strategy, WGTStrategy) and not self._sites
        if not are_agents and not self._account.options.pooled:
            self._ranks.sum_in_place(gradient.div_(self._ranks.size))
        set_gradients(parameters, gradient)
        self._steps_left, self._has_spent = self._steps_left - 1, True
        self._stop_at_the_budget(self._trainer.global_step + 1)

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
        with self._group.failing_together(private=True):  # A refusal may give the number of images.
            members, unit = loaders.units_of(loader, self._patients, balances=self._account.options.balance)
            if not self._account.has_begun:  # A refusal of a run that has begun would only lose what it has spent.
                require_fit_for_privacy(loader.dataset, self._patients)
        # Nothing can show that the devices of one site hold different records, so they count as sharing them.
        self._shares_data = self._ranks.size > 1 if self._sites else loaders.shards(loader)
        size, pieces = self._size(loader, members, unit), trainer.accumulate_grad_batches
        expected, samplers = loader.batch_sampler.batch_size * pieces, trainer.world_size if self._shares_data else 1
        own, everyone = Sampling.of(size, expected, samplers, unit), self._group.all_gather((size.units, expected))
        pooled, agreed = self._account.options.pooled, self._account.pooled_rate
        self._sampling, steps = planned_epoch(own, expected, everyone, pooled, agreed)
        shuffles = trainer.strategy.root_device.type != "cpu"
        self._loader = PoissonLoader(loader, members, self._sampling, steps, pieces, self._sampling_noise, shuffles)
        return process(self._loader)

    def _size(self, loader: Any, members: list[NDArray[np.int64]], unit: str) -> Size:
        """Collective. The true number of units never leaves this machine, or this site."""
        trainer, account = self._trainer, self._account
        has_other_hosts = trainer.num_nodes > 1 and not self._sites
        if not has_other_hosts:
            loaders.check_sites(self._ranks.all_gather(len(members)), shared=self._shares_data)
        size = account.size_for(self._group, len(members), self._noise.for_purpose(3), has_sites=self.has_sites)
        if (has_other_hosts or self._sites) and not account.has_begun:
            # The count is paid for before the first real step can show a mistake.
            with self._group.failing_together(private=True), failure_explained(self._account):
                if size.source == COUNTED:
                    self._try_made_up_units(loader, members[0])
            account.pay_before_telling(self._group, unit, self._session)
        if self._shares_data:
            size = Size(*self._ranks.broadcast(tuple(size)))
            with self._ranks.failing_together():
                if not size.could_be_of(len(members), account.options.budget):
                    raise UsageError(f"The ranks have different data, {loaders.WOULD_BE_SHARDED}")
        return size

    def _try_made_up_units(self, loader: Any, unit: NDArray[np.int64]) -> None:
        """The real step gets one unit, with BatchNorm held. A plain Trainer may need two, so either will do."""
        trainer, noise = self._trainer, self._sampling_noise
        try:
            try_a_step(trainer, trainer.datamodule, made_up_batch(loader, unit, 1, noise))
        except UsageError:
            try_a_step(trainer, trainer.datamodule, made_up_batch(loader, unit, 2, noise))

    def _transfer(self, transfer: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """The batch that `on_train_batch_start` and `on_train_batch_end` get. The step has copies of its own."""
        trainer = self._trainer
        if not self._is_ours:
            return transfer(batch, *args, **kwargs)
        self._piece, self._batch_is_used, self._loader.is_handed_out = self._loader.current, False, False
        if has_own_hooks(trainer, "on_train_batch_start", "on_train_batch_end"):
            if has_own_hooks(
                trainer, "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
            ):
                batch = self._units.after_batch_hooks(self._piece.stacks)
            batch = map_fields(lambda v: sent_to(v, trainer.strategy.root_device) if torch.is_tensor(v) else v, batch)
        mark_private(fields_of(batch))
        self._batch_versions = _versions(batch)
        return batch

    def _forward(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if self._batch_is_used:
            raise UsageError(
                "DPSGD needs one forward and backward pass for each batch. Use an optimiser that takes one."
            )
        self._batch_is_used = True
        if _versions(batch) != self._batch_versions:
            message = (
                "A hook changed the batch in on_train_batch_start, which has no effect under DPSGD. Do that in "
                "on_after_batch_transfer or in training_step."
            )
            if not self._has_spent:
                raise UsageError(message)
            notify(message)
        self._buffers.check(waits=not self._has_spent)  # No gradient may be computed from a changed buffer.
        if self._is_first_batch:
            self._before_the_first_batch()
        self._step.begin(self._piece.sample, self._trained())
        add = (lambda *_: None) if self._piece.is_empty else self._step.add
        with failure_explained(self._account):
            output = self._units.run(self._piece.stacks, args, self._trained(), add)
        self._loader.current = self._piece._replace(stacks=self._units.latest_batch)
        # The gradients are already clipped and summed, so Lightning's backward pass gets a loss without a graph.
        output["loss"] = output["loss"].float().mean().requires_grad_()
        mark_private(fields_of(output))
        return output

    def _stop_at_the_budget(self, steps_taken: int) -> None:
        trainer = self._trainer
        is_early = steps_taken < trainer.estimated_stepping_batches
        if self._steps_left <= 0 and is_early:
            notify(f"DPSGD stops training after step {steps_taken}, because its budget is spent.")
        # Epochs without privacy had another length, so the Trainer may have more steps left than it estimates.
        if self._steps_left <= 0 and (is_early or "earlier training" in self._account.caveats):
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _trained(self) -> list[torch.Tensor]:
        return [p for group in self._trainer.optimizers[0].param_groups for p in group["params"] if p.requires_grad]


def _versions(batch: Any) -> list[tuple[int, int]]:
    return [(id(field), field._version) for field in fields_of(batch) if isinstance(field, torch.Tensor)]


def _hide_the_loss(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Some optimisers set their step size from the loss, which has no noise."""
    closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)

    def without_result() -> None:
        closure()

    return (args[:1], {**kwargs, "closure": without_result}) if callable(closure) else None
