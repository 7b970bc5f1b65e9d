"""When tracking starts, stops and gives way to the average model, as a Trainer goes through a fit."""

import math
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_wgt.errors import UsageError
from lightning_wgt.patches import patched
from lightning_wgt.peers.group import Group, SingleProcess
from lightning_wgt.peers.site_group import SiteGroup
from lightning_wgt.trainers import running_averages
from lightning_wgt.wgt import averaging
from lightning_wgt.wgt.agent import RankState
from lightning_wgt.wgt.decay import Decay, LateDecay, resolve_decay
from lightning_wgt.wgt.divergence import NanSource
from lightning_wgt.wgt.messages.sync import DATA_ENDS
from lightning_wgt.wgt.options import TrackingOptions
from lightning_wgt.wgt.run import TrackingRun
from lightning_wgt.wgt.schedule import with_exact_steps
from lightning_wgt.wgt.strategy.checkpoints import requeue_job, save_for_the_next_job
from lightning_wgt.wgt.strategy.data_order import DataOrder
from lightning_wgt.wgt.topology import Topology, check_name


class Tracking(L.Callback):
    """The strategy puts this first among the callbacks, because a strategy's own hooks run only after theirs.

    While they train, the ranks' weights differ. Evaluation, checkpoints and the finished fit get their average.
    """

    def __init__(self, settings: TrackingOptions, site_weights: str) -> None:
        self._settings, self._site_weights = settings, site_weights
        self.run: TrackingRun | None = None
        self.resumed: dict[str, Any] | None = None
        """This rank's own state from a checkpoint, until tracking starts from it."""
        self.records = 0
        """The size of this site's training data, for `site_weights="size"`."""
        self.has_summed_gradients = False
        """Set by pooled DP-SGD. Every site then takes the same step, and there is nothing left to exchange."""
        self.sends_buffers = True
        """DP-SGD turns it off. Buffers are then constant, and one that a hook has written to must not leave."""
        self._average: averaging.TemporaryAverage | None = None
        self._finished: tuple[dict[str, int], dict[str, Any]] | None = None

    def attach(self, trainer: Any, group: Group, undo: ExitStack) -> None:
        """Collective. Take part in one call of the Trainer, until `undo` closes."""
        self._trainer, self._group, self._undo = trainer, group, undo
        self.resumed, self.records, self.data_order, self._terminating = None, 0, DataOrder(), False
        self.has_summed_gradients, self._nan_source = False, NanSource(group.name_of(group.rank))
        self.sends_buffers = True
        loop, signals, self._requeuing = trainer.fit_loop.epoch_loop, trainer._signal_connector, False
        start_epoch = loop.on_run_start

        def start(fetcher: Any) -> None:
            self._stop_if_agreed()  # Once the epoch's order is drawn, a resumed run would draw another.
            self.data_order.start_epoch(start_epoch, fetcher, trainer.current_epoch, loop.batch_progress.current.ready)

        undo.enter_context(patched(loop, "_TrainingEpochLoop.on_run_start", start))
        undo.enter_context(patched(loop, "_TrainingEpochLoop._broadcast_sigterm_tensor", self._stop_if_agreed))
        undo.enter_context(patched(signals, "_SignalConnector._sigterm_notifier_fn", self._sigterm))
        if trainer.state.fn == "fit":
            undo.enter_context(patched(signals, "_SignalConnector._slurm_sigusr_handler_fn", self._requeue_signal))
        trainer.callbacks.insert(0, self)
        undo.callback(lambda: trainer.callbacks.remove(self))
        undo.callback(self._detach)
        settings = self._settings
        with group.failing_together():
            self._topology = Topology.build(settings.topology, group.size, settings.mixing)
            if isinstance(settings.topology, str) and check_name(settings.topology) == TrackingOptions.topology:
                self._topology = self._topology.on_links(group.has_link)
            self._topology.require_links(group.has_link)
            settings.step_size(group.rank, group.size)

    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        return {
            "mixing": self._settings.mixing,
            "topology": self._topology.digest,
            "wire_bits": self._settings.wire_bits,
            "site_weights": self._site_weights,
        }

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        group, decay = self._group, _decay_for_fit(self._settings.decay, trainer)
        group.require_same("settings", {"decay": [f"{decay(step):.6g}" for step in (0, 1, 10, 100, 1000, 10**5)]})
        sizes = group.all_gather(self.records) if self._site_weights == "size" else [1] * group.size
        if not all(sizes):
            raise UsageError("site_weights='size' needs a training loader whose data set has a length on every rank.")
        saved, self.resumed, self._finished = self.resumed or {}, None, None
        mixing_seed = saved.get("mixing_seed") or self._settings.draw_mixing_seed()
        steps = trainer.estimated_stepping_batches if trainer.estimated_stepping_batches >= 1 else math.inf
        so_far = saved.get("averages_gradients", False) if saved else None
        topology = with_exact_steps(self._topology, self._settings, pl_module, steps, group.has_link, so_far)
        group.require_same("settings", {"the steps that gossip": topology.gossip_steps})
        site = RankState(
            pl_module, self._settings, topology, group, decay,
            mixing_seed=group.devices.broadcast(mixing_seed) if isinstance(group, SiteGroup) else mixing_seed,
            weight=sizes[group.rank] * len(sizes) / sum(sizes),
            steps=steps,
            name=group.name_of(group.rank),
            in_use=set(saved.get("in_use", ())),
        )  # fmt: skip
        if self.has_summed_gradients:
            alone = Topology.build("complete", 1)
            site = replace(
                site,
                settings=TrackingOptions(),
                topology=alone,
                transport=SingleProcess(),
                decay=lambda _: 1.0,
                weight=1.0,
            )
        self.run = TrackingRun(
            site,
            group.host_transport() if site.topology.agents > 1 else None,
            trainer.global_step // max(len(trainer.optimizers), 1),
            lambda: _position(trainer),
            lambda: self._nan_source.note_step(pl_module),
            sends_buffers=self.sends_buffers,
        )
        states = iter(saved.get("agents", ()))
        for optimizer in trainer.optimizers:
            self.run.attach(optimizer, next(states, None))
        if saved:
            self.data_order.resume_from(saved["data_order"])

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.run is not None:
            self.run.in_batch = True
            last = trainer.is_last_batch or trainer.global_step + 1 == trainer.max_steps
            self.run.measuring = not trainer.barebones and (last or trainer._logger_connector.should_update_logs)

    def on_before_backward(self, trainer: L.Trainer, pl_module: L.LightningModule, loss: torch.Tensor) -> None:
        if self.run is None:
            return
        if loss.is_cpu:
            self.run.has_infinite_loss |= not loss.isfinite().all()
        elif getattr(trainer.precision_plugin, "scaler", None) is None:  # A scaler skips a step that is not finite.
            self._nan_source.note_loss(loss)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        if self.run is not None:
            self.run.in_batch = False
            if self.run.measuring:
                pl_module.log_dict(self.run.metrics(), batch_size=1)
        # A single rank has nobody to agree with, and Lightning does not ask it before each batch.
        is_between_steps = not trainer.is_last_batch and not trainer.fit_loop._should_accumulate()
        if self._requeuing and trainer.world_size == 1 and is_between_steps:
            self._stop_if_agreed()

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.use_average()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.finish()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        if self._group.size > 1 and not self.all_stop_on(exception):
            for callback in trainer.checkpoint_callbacks:
                self._undo.enter_context(patched(callback, "ModelCheckpoint.save_on_exception", False))
                if isinstance(callback, OnExceptionCheckpoint):
                    self._undo.enter_context(patched(callback, "OnExceptionCheckpoint.on_exception", lambda *_: None))

    def finish(self) -> None:
        """Leave the average on every rank, and remember the rest for a checkpoint that is saved after the fit."""
        if self.run is not None:
            self.use_average()
            own = self.own_state()
            self.run.close()
            self._detach()
            self._finished = (self._checksums(), own) if own else None
        elif self.resumed is not None:  # The fit was resumed, but had no step left to take.
            averaging.take_average(self._trainer.lightning_module, self._group)
            self.resumed = None

    @property
    def uses_average(self) -> bool:
        return self._average is not None

    def use_average(self) -> None:
        """Collective. Put the ranks' average into the module, until `use_own_weights`."""
        if self._average is None and (self.run is not None or self.resumed is not None):
            with self._group.waiting():  # On a GPU the host waits for the peers only when it reads a result.
                if self.run is not None:
                    self._nan_source.check(wait=True)
                    self.run.check_divergence()
                    self.run.settle()  # This frees the inboxes, which makes room for the rank's own weights.
                self._average = averaging.TemporaryAverage(self._trainer.lightning_module, self._group)
                # The mean of the ranks' running averages is the running average of their mean.
                for model in running_averages(self._trainer):
                    home = next(model.parameters()).device
                    averaging.take_average(model.to(self._trainer.strategy.root_device), self._group)
                    model.to(home)

    def use_own_weights(self) -> None:
        if self._average is not None:
            self._average.end()
        self._average = None

    def own_state(self) -> dict[str, Any] | None:
        """What this rank needs to resume, or None if the weights have changed since tracking ended."""
        if self.run is not None:
            weights = self._average.own_weights() if self._average else {}
            return {**self.run.state(), "weights": weights, "data_order": self.data_order.state()}
        if self._finished is not None and self._finished[0] == self._checksums():
            return self._finished[1]
        return None

    def all_stop_on(self, exception: BaseException) -> bool:
        """Whether every rank raises this at the same step, so that they can still save together."""
        return isinstance(exception, SIGTERMException) and self.run is not None and self.run.should_stop

    def _sigterm(self, signum: int, frame: Any) -> None:
        trainer = self._trainer
        if isinstance(self._group, SiteGroup):  # One site's shutdown must not stop the others, who wait for its return.
            sys.exit(128 + signum)
        if not self._terminating and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal.SIGTERM)
        self._terminating = True
        if self._group.size == 1 or trainer.state.fn != "fit":
            trainer._signal_connector.received_sigterm = True

    def _requeue_signal(self, signum: int, frame: Any) -> None:
        if isinstance(self._group, SiteGroup):
            requeue_job(self._trainer)  # A site comes back to the last checkpoint that all sites have.
        else:
            self._requeuing = True

    def _stop_if_agreed(self) -> None:
        if self.run is not None:
            self.run.stop_requested = self._terminating or self._requeuing
            if self.run.should_stop:
                if any(self._group.all_gather(self._requeuing)):
                    save_for_the_next_job(self._trainer, self._group)
                    requeue_job(self._trainer)
                self._trainer._signal_connector.received_sigterm = True
                raise SIGTERMException

    def _detach(self) -> None:
        if self.run is not None:
            self.run.detach()
        self.run = self._average = None

    def _checksums(self) -> dict[str, int]:
        return averaging.checksums(averaging.weights_of(self._trainer.lightning_module))


def _position(trainer: Any) -> tuple[int, int]:
    """The epoch and the batch, or `DATA_ENDS` if a loader without a length ends before the Trainer's limits."""
    batch = trainer.fit_loop.epoch_loop.batch_idx
    is_at_a_limit = batch + 1 >= trainer.num_training_batches or 0 <= trainer.max_steps <= trainer.global_step + 1
    return trainer.current_epoch, DATA_ENDS if trainer.is_last_batch and not is_at_a_limit else batch


def _decay_for_fit(decay: Decay | float | None, trainer: Any) -> Decay:
    """Under manual optimisation a batch may take any number of steps, so the default follows the Trainer's progress."""
    steps = trainer.estimated_stepping_batches
    if decay is not None or trainer.lightning_module.automatic_optimization or not 1 <= steps < math.inf:
        return resolve_decay(decay, steps)
    batches = trainer.num_training_batches * (trainer.max_epochs or -1)
    by_batches, by_steps = (
        LateDecay(int(length)) if 1 <= length < math.inf else lambda _: 1.0 for length in (batches, trainer.max_steps)
    )
    return lambda _: min(by_batches(trainer.fit_loop.epoch_loop._batches_that_stepped), by_steps(trainer.global_step))
