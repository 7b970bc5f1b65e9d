"""Lightning's side of weighted gradient tracking."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_wgt import _peers
from lightning_wgt._patching import replaced
from lightning_wgt.errors import PeerError, UsageError
from lightning_wgt.tracking import agreement, averaging, loaders, rendezvous
from lightning_wgt.tracking.agent import Site
from lightning_wgt.tracking.checkpoints import Checkpoints
from lightning_wgt.tracking.data_order import DataOrder
from lightning_wgt.tracking.decay import decay_for_fit
from lightning_wgt.tracking.optimizers import check_optimizer
from lightning_wgt.tracking.run import Run
from lightning_wgt.tracking.settings import Settings
from lightning_wgt.tracking.topology import Topology
from lightning_wgt.tracking.transport import BatchedTransport, GlooTransport
from lightning_wgt.tracking.watchdog import Watchdog, is_link_fault


class WGTStrategy(DDPStrategy):
    """Weighted gradient tracking: each rank exchanges with its neighbours in a graph, in place of all-reduce.

    It is no privacy guarantee: whoever sees a rank's messages can recover its gradients.

    Args:
        topology: `"one_peer_exponential"`, `"exponential"`, `"ring"`, `"complete"`, a networkx graph, a list of
            (sender, receiver) edges, or a list of such graphs that repeats.
        decay: λ, as a number (1.0 is plain gradient tracking) or a function of the step. By default `LateDecay`
            over the length of the run.
        timeout: A rank that dies or freezes ends the others within this time.
        mixing: `"equal"` weights, or `"random"` ones that each rank draws anew at every step. `"auto"` staggers x and y
            on the default graph from 3 ranks on, which suits sites whose data differ, and is `"equal"` elsewhere.
        step_sizes: A factor on the learning rate for each rank.
        site_weights: Whether each rank's data counts `"equal"`ly or by its `"size"`.
        wire_bits: 32 is exact. 16 and 8 send rounded values, and the sender keeps the remainder.
        seed: Makes random mixing weights repeatable. By default they are each rank's secret.
        adam_correction: Give Adam and its kin the step that they would take under all-reduce.
        start_method: As in `DDPStrategy`. By default `"fork"` in a notebook and `"popen"` elsewhere.
        process_group_backend: As in `DDPStrategy`.
        find_unused_parameters: Accepted as in `DDPStrategy`. Unused parameters always work.
    """

    strategy_name = "wgt"

    def __init__(
        self,
        topology: Any = "one_peer_exponential",
        decay: float | Callable[[int], float] | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        *,
        mixing: str = "auto",
        step_sizes: Sequence[float] | None = None,
        site_weights: str = "equal",
        wire_bits: int = 32,
        seed: int | None = None,
        adam_correction: bool = True,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] | None = None,
        process_group_backend: str | None = None,
        find_unused_parameters: bool = True,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
    ) -> None:
        timeout = timedelta(minutes=30) if timeout is None else timeout
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise UsageError(f"timeout must be a positive timedelta, such as timedelta(minutes=5), not {timeout!r}.")
        if site_weights not in ("equal", "size"):
            raise UsageError(f"site_weights must be 'equal' or 'size', not {site_weights!r}.")
        super().__init__(
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method or ("fork" if _IS_INTERACTIVE else "popen"),
        )
        self._settings = Settings(topology, decay, mixing, step_sizes, wire_bits, seed, adam_correction)
        self._site_weights = site_weights
        self._limit = timeout
        # A part of the timeout is kept back for finding the culprit and ending the process.
        self._patience = timeout - min(timeout * 0.4, timedelta(seconds=10))
        self._run: Run | None = None
        self._watchdog: Watchdog | None = None
        self._session: ExitStack | None = None
        self._checkpoints: Checkpoints | None = None
        self._control_group: Any = None
        self._interlude: averaging.Interlude | None = None
        self._resumed: dict[str, Any] | None = None
        self._finished: tuple[dict[str, int], dict[str, Any]] | None = None
        self._failed = self._terminating = self._uneven_evaluation = self._evaluating_batch = False

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        for name, method in (("wgt", None), ("wgt_spawn", "spawn"), ("wgt_fork", "fork"), ("wgt_notebook", "fork")):
            strategy_registry.register(
                name, cls, description="Weighted gradient tracking", override=True, start_method=method
            )

    @property
    def _module(self) -> L.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    # Start and end

    def setup_environment(self) -> None:
        trainer = self._module.trainer
        if self._layer_sync is not None:
            raise UsageError(
                "WGT cannot use sync_batchnorm, which is a global step. It mixes BatchNorm's buffers itself."
            )
        if getattr(trainer, "_val_check_time_interval", None) is not None and self.world_size > 1:
            raise UsageError(
                "WGT cannot use a time as val_check_interval, since the ranks' clocks would choose different steps. "
                "Give a number of batches."
            )
        if self.root_device.type != "cpu" and self._get_process_group_backend() != "nccl" and self.world_size > 1:
            raise UsageError("On GPUs WGT needs the nccl backend, as gloo cannot send their tensors point to point.")
        super().setup_environment()
        self._failed = self._terminating = self._uneven_evaluation = False
        self._resumed = None
        self._data_order = DataOrder()
        self._records = 0
        self._checkpoints = Checkpoints(
            self.checkpoint_io, self.global_rank, plain_io=type(self.checkpoint_io) is TorchCheckpointIO
        )
        self._session = ExitStack()
        self._take_over_loops(trainer, self._session)
        with self._waiting():
            with _peers.failing_together():
                self._topology = Topology.build(self._settings.topology, self.world_size, self._settings.mixing)
                self._settings.step_size(self.global_rank, self.world_size)
            own = {
                "mixing": self._settings.mixing,
                "topology": self._topology.digest,
                "wire_bits": self._settings.wire_bits,
                "site_weights": self._site_weights,
            }
            agreement.require_same("settings", agreement.trainer_facts(trainer) | own)

    def setup_distributed(self) -> None:
        if rendezvous.store_outlives_ranks() and not dist.is_initialized():
            self.set_world_ranks()
            dist.init_process_group(
                self._get_process_group_backend(),
                store=rendezvous.fresh_store(self.global_rank, self.world_size, self._limit),
                rank=self.global_rank,
                world_size=self.world_size,
                timeout=self._limit,
                device_id=None if self.root_device.type == "cpu" else self.root_device,
            )
        super().setup_distributed()

    def _take_over_loops(self, trainer: L.Trainer, session: ExitStack) -> None:
        """Replace the parts of Lightning's loops that assume all-reduce or a shared disk. They have no hooks."""
        loop, connector = trainer.fit_loop.epoch_loop, trainer._checkpoint_connector
        start_epoch, resume_start = loop.on_run_start, connector.resume_start

        def resume(path: Any = None, weights_only: bool | None = None) -> None:
            assert self._checkpoints is not None
            with self._waiting():
                resume_start(self._checkpoints.agree_on(str(path) if path else None), weights_only if path else True)

        def start(fetcher: Any) -> None:
            self._data_order.start_epoch(start_epoch, fetcher, trainer.current_epoch, loop.batch_progress.current.ready)

        for owner, name, replacement in (
            (loop, "_broadcast_sigterm_tensor", self._stop_if_agreed),
            (loop, "on_run_start", start),
            (connector, "resume_start", resume),
            (trainer._signal_connector, "_sigterm_notifier_fn", self._on_sigterm),
        ):
            session.enter_context(replaced(owner, name, replacement))
        hooks = _Hooks(self)
        trainer.callbacks.insert(0, hooks)  # type: ignore[attr-defined]
        session.callback(lambda: trainer.callbacks.remove(hooks))  # type: ignore[attr-defined]

    def setup(self, trainer: L.Trainer) -> None:
        if self.world_size > 1:
            if dist.get_backend() == "nccl":
                self._control_group = self._control_group or dist.new_group(backend="gloo", timeout=self._patience)
            self._watchdog = Watchdog(self._limit.total_seconds())
            _set_timeout(self._patience)
        Strategy.setup(self, trainer)  # DDP's own would wrap the model.
        fitting = trainer.state.fn == "fit"
        with self._waiting():
            agreement.require_same("models", agreement.model_facts(self._module, self.optimizers if fitting else []))
            agreement.require_same("data", agreement.data_facts(trainer))
            for optimizer in self.optimizers if fitting else []:
                check_optimizer(optimizer, loss_is_scaled=getattr(self.precision_plugin, "scaler", None) is not None)
            if self._resumed is None:
                averaging.copy_from_first_rank(self._module)
            else:
                averaging.put_back(self._module, self._resumed["weights"])

    def _setup_model(self, model: Any) -> Any:
        return model

    def _start_tracking(self, trainer: L.Trainer) -> None:
        decay = decay_for_fit(self._settings.decay, trainer)
        with self._waiting():
            agreement.require_same(
                "settings", {"decay": [f"{decay(step):.6g}" for step in (0, 1, 10, 100, 1000, 10**5)]}
            )
            sizes = _peers.gather_values(self._records) if self._site_weights == "size" else [1] * self.world_size
        if not all(sizes):
            raise UsageError("site_weights='size' needs a training loader whose data set has a length on every rank.")
        saved, self._resumed, self._finished = self._resumed or {}, None, None
        transport = BatchedTransport() if dist.get_backend() == "nccl" else GlooTransport(self._patience)
        site = Site(
            self._module, self._settings, self._topology, transport, decay,
            mixing_seed=saved.get("mixing_seed") or self._settings.draw_mixing_seed(),
            weight=sizes[self.global_rank] * len(sizes) / sum(sizes),
            in_use=set(saved.get("in_use", ())),
        )  # fmt: skip
        control = GlooTransport(self._patience, self._control_group) if self.world_size > 1 else None
        loop = trainer.fit_loop.epoch_loop
        self._run = Run(
            site,
            control,
            trainer.global_step // max(len(self.optimizers), 1),
            lambda: (trainer.current_epoch, loop.batch_idx),
            self._waiting,
        )
        states = iter(saved.get("agents", ()))
        for optimizer in self.optimizers:
            self._run.attach(optimizer, next(states, None))
        if saved:
            self._data_order.resume_from(saved["data_order"])

    def _finish_tracking(self) -> None:
        """Leave the average on every rank, and remember the rest for a checkpoint that is saved after the fit."""
        if self._run is not None:
            self._use_average()
            own = self._own_state()
            self._run.close()
            self._run.detach()
            self._run = self._interlude = None
            self._finished = (self._checksums(), own) if own else None
        elif self._resumed is not None:  # A resume that had no step left to take.
            with self._waiting():
                averaging.take_average(self._module)
            self._resumed = None

    def _all_stop_on(self, exception: BaseException) -> bool:
        return isinstance(exception, SIGTERMException) and self._run is not None and self._run.should_stop

    def _cancel_saving_on(self, exception: BaseException) -> None:
        """A save needs all ranks, and after one rank's failure the others will not come."""
        if self._session is not None and self.world_size > 1 and not self._all_stop_on(exception):
            for callback in self._module.trainer.checkpoint_callbacks:
                self._session.enter_context(replaced(callback, "save_on_exception", False))

    def on_exception(self, exception: BaseException) -> None:
        if self._all_stop_on(exception):
            return
        self._failed = True
        if self._watchdog is None or isinstance(exception, PeerError):
            return
        if is_link_fault(exception):
            exception.add_note(str(self._watchdog.blame()))
        else:  # Other messages may quote a site's data.
            self._watchdog.confess(
                type(exception).__name__ + (f": {exception}" if _is_about_tracking(exception) else "")
            )

    def teardown(self) -> None:
        try:
            if not self._failed and self._session is not None:
                self._finish_tracking()
        finally:
            if self._run is not None:
                self._run.detach()
            if self._watchdog is not None:
                self._watchdog.stop()
            if self._session is not None:
                self._session.close()
            watched = self._watchdog is not None
            self._run = self._watchdog = self._session = self._interlude = None
        if watched and not self._failed:
            self.barrier()  # Rank 0 may hold the store, which the heartbeats needed until now.
            _set_timeout(self._limit)
        super().teardown()

    # Steps

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with self._run.stepping(optimizer) if self._run else nullcontext():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def _on_sigterm(self, signum: int, frame: Any) -> None:
        trainer = self._module.trainer
        if not self._terminating and self.launcher is not None:
            self.launcher.kill(signal.SIGTERM)
        self._terminating = True
        if self.world_size == 1 or trainer.state.fn != "fit":
            trainer._signal_connector.received_sigterm = True

    def _stop_if_agreed(self) -> None:
        if self._run is not None:
            self._run.stop_requested = self._terminating
            if self._run.should_stop:
                self._module.trainer._signal_connector.received_sigterm = True
                raise SIGTERMException

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self._module.trainer
        with self._waiting():
            if trainer._accelerator_connector.use_distributed_sampler and self.world_size > 1:
                loaders.require_one_dataset_if_sharded(dataloader, compare_records=trainer.training)
            lengths = _peers.gather_values(loaders.length_of(dataloader))
        if not trainer.training:
            self._uneven_evaluation |= len(set(lengths)) > 1
            return dataloader
        self._data_order.before_opening(dataloader)
        # DPSGD's loader counts patients, where it has them. The number of their images must not reach the peers.
        self._records = getattr(dataloader, "units", 0) or loaders.length_of(getattr(dataloader, "dataset", None)) or 0
        if len(set(lengths)) == 1:
            return dataloader
        if not all(lengths):
            raise UsageError(
                f"The ranks' training loaders have the lengths {lengths}. Each site needs at least one batch."
            )
        return loaders.Cycled(dataloader, max(lengths))

    # The average model

    def _use_average(self) -> None:
        if self._interlude is None and (self._run is not None or self._resumed is not None):
            if self._run is not None:
                self._run.check_divergence()
            with self._waiting():
                self._interlude = averaging.Interlude(self._module)
                # The mean of the ranks' running averages is the running average of their mean.
                for model in _running_averages(self._module.trainer):
                    home = next(model.parameters()).device
                    averaging.take_average(model.to(self.root_device))
                    model.to(home)

    def _use_own_weights(self) -> None:
        if self._interlude is not None:
            self._interlude.end()
        self._interlude = None

    def _checksums(self) -> dict[str, int]:
        return averaging.checksums(averaging.weights_of(self._module))

    def on_validation_end(self) -> None:
        self._use_own_weights()

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().test_step(*args, **kwargs)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._evaluating_batch = True
        try:
            yield
        finally:
            self._evaluating_batch = False

    # Checkpoints

    def _own_state(self) -> dict[str, Any] | None:
        if self._run is not None:
            weights = self._interlude.own_weights() if self._interlude else {}
            return {**self._run.state(), "weights": weights, "data_order": self._data_order.state()}
        if self._finished is not None and self._finished[0] == self._checksums():
            return self._finished[1]
        return None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        was_averaged = self._interlude is not None
        self._use_average()
        state = super().lightning_module_state_dict()
        if self._run is not None:  # Views of the flat buffers would change under the file's feet.
            state.update({name: value.clone() for name, value in state.items() if isinstance(value, torch.Tensor)})
        self._state_to_save = self._own_state()
        if not was_averaged:
            self._use_own_weights()
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        own, self._state_to_save = getattr(self, "_state_to_save", None), None
        if self._checkpoints is None or not dist.is_initialized():
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        with self._waiting():
            resumable = all(_peers.gather_values(own is not None and "optimizer_states" in checkpoint))
            self._checkpoints.save(checkpoint, own if resumable else None, str(filepath), storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self._checkpoints is None or not dist.is_initialized():
            return super().load_checkpoint(checkpoint_path, weights_only)
        resuming = self._module.trainer.state.fn == "fit"
        checkpoint = self._checkpoints.load(str(checkpoint_path), weights_only, resuming=resuming)
        own = checkpoint.pop("wgt_rank", None)
        self._resumed = own if resuming else None
        return checkpoint

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._checkpoints is None:
            super().remove_checkpoint(filepath)
        else:
            self._checkpoints.remove(str(filepath))

    # Lightning's global collectives

    def _waiting(self) -> AbstractContextManager[None]:
        return self._watchdog.waiting() if self._watchdog else nullcontext()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._waiting():
            super().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        with self._waiting():
            return _peers.broadcast_value(obj, src)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        with self._waiting():
            return super().all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: torch.Tensor, group: Any = None, reduce_op: Any = "mean") -> torch.Tensor:
        if self._uneven_evaluation and self._evaluating_batch:
            raise UsageError(
                "The sites have different numbers of evaluation batches, so a metric cannot be synced at each step. "
                "Log it with on_step=False, or with sync_dist=False."
            )
        with self._waiting():
            return super().reduce(tensor, group, reduce_op)


def _running_averages(trainer: L.Trainer) -> Iterator[torch.nn.Module]:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            yield callback._average_model.module
        elif isinstance(callback, StochasticWeightAveraging) and callback._average_model is not None:
            yield callback._average_model


def _set_timeout(timeout: timedelta) -> None:
    getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(timeout)


def _is_about_tracking(exception: BaseException) -> bool:
    return isinstance(exception, UsageError) and str(exception).startswith(("WGT", "Rank"))


class _Hooks(L.Callback):
    """First among the callbacks, because a strategy's own hooks run only after theirs."""

    def __init__(self, strategy: WGTStrategy) -> None:
        self._strategy = strategy

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._strategy._start_tracking(trainer)

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._strategy._run is not None:
            self._strategy._run.in_batch = True
            last = trainer.is_last_batch or trainer.global_step + 1 == trainer.max_steps
            self._strategy._run.measuring = not trainer.barebones and (
                last or trainer._logger_connector.should_update_logs
            )

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        if (run := self._strategy._run) is not None:
            run.in_batch = False
            if run.measuring:
                pl_module.log_dict(run.metrics(), batch_size=1)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._strategy._use_average()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._strategy._finish_tracking()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._strategy._cancel_saving_on(exception)


WGTStrategy.register_strategies(StrategyRegistry)
