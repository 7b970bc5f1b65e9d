"""Lightning's `Strategy` interface for weighted gradient tracking. `tracking.py` follows the course of a fit."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Literal

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, Strategy, StrategyRegistry
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_wgt.errors import UsageError
from lightning_wgt.patches import patched
from lightning_wgt.peers import rendezvous
from lightning_wgt.peers.distributed import joined_processes
from lightning_wgt.peers.group import Group, SingleProcess
from lightning_wgt.peers.site_group import SiteGroup
from lightning_wgt.peers.sites import Sites
from lightning_wgt.trainers import shards_loaders
from lightning_wgt.wgt import averaging
from lightning_wgt.wgt.optimizers import check_optimizer
from lightning_wgt.wgt.options import TrackingOptions
from lightning_wgt.wgt.strategy import agreement, loaders
from lightning_wgt.wgt.strategy.checkpoints import Checkpoints
from lightning_wgt.wgt.strategy.rejoining import RejoiningLauncher
from lightning_wgt.wgt.strategy.site_checkpoints import SiteCheckpoints
from lightning_wgt.wgt.strategy.tracking import Tracking

_AS_LONG_AS_A_SITE_MAY_WAIT = timedelta(days=20)
"""A site's other devices wait this long for its first, which may be waiting for a link. Gloo allows little more."""


class _NotingLauncher(_MultiProcessingLauncher):
    """Lightning attaches a fit's data only in the ranks that it starts, and `publish` needs it in their parent."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        is_fit, result = trainer.state.fn == "fit", super().launch(function, *args, trainer=trainer, **kwargs)
        if is_fit:
            module, training, validation, data = args[:4]
            data, training = (training, None) if isinstance(training, L.LightningDataModule) else (data, training)
            trainer._data_connector.attach_data(module, training, validation, datamodule=data)
        return result


class WGTStrategy(DDPStrategy):
    """Weighted gradient tracking: ranks gossip with their neighbours in a graph, in place of DDP's all-reduce.

    Keep the optimiser and the learning rate that you use under DDP. Validation, checkpoints and the finished fit see
    the ranks' average model. It is no privacy guarantee: whoever sees a rank's messages can recover its gradients.

    By default the ranks also take exact averages, in one or two hops, which keeps all-reduce's accuracy. With two
    ranks, a complete graph, or at least 4 MiB of trainable parameters, they average their gradients at every step.
    Otherwise every second step is exact, as are all in the first and the last tenth of the run. Exact averages need
    `mixing="auto"`, `wire_bits=32`, the default or a complete graph, and a link between every two ranks.

    Args:
        topology: Who gossips with whom. `"one_peer_exponential"` sends to the rank 1, 2, 4, … places on, in turn, and
            `"exponential"` to all of those. Or `"ring"`, `"complete"`, a networkx graph, a list of (sender, receiver)
            edges, or a list of such graphs that repeats.
        decay: The weight λ of the gradient, as a number (1.0 is plain gradient tracking) or a function of the step. By
            default `LateDecay` over the length of the run. Giving one also turns off the default's pacing of SGD's
            rate: a warm-up under momentum without exact steps, and shorter gossip steps without momentum.
        timeout: A rank that dies or freezes ends the others within this time. It does not apply to `sites`.
        sites: The institutions to fit with. Each is then one agent, and the Trainer's ranks are its own devices.
        mixing: `"auto"` adds the exact averages above, and is `"staggered"` where it cannot. The others only ever
            gossip. `"equal"` weights are the paper's. `"random"` ones are drawn anew by each rank at every step.
            `"staggered"` sends x and y to different peers on the default graph from 3 ranks on, which suits sites
            whose data differ, and is `"equal"` elsewhere.
        step_sizes: A factor on the learning rate for each rank.
        site_weights: Whether each rank's data counts `"equal"`ly or by its `"size"`.
        wire_bits: 32 is exact. 16, 8, 4 and 2 send rounded values, and the sender keeps the remainder.
        seed: Makes random mixing weights repeatable. By default they are each rank's secret.
        adam_correction: Under gossip, multiply the step of Adam and its kin by √ranks, which gives the step that they
            would take under all-reduce.
        start_method: As in `DDPStrategy`. By default `"fork"` in a notebook and `"popen"` elsewhere.
        process_group_backend: As in `DDPStrategy`.
        find_unused_parameters: Accepted as in `DDPStrategy`. Unused parameters always work.
        cluster_environment: As in `DDPStrategy`.
        checkpoint_io: As in `DDPStrategy`.
    """

    strategy_name = "wgt"

    def __init__(
        self,
        topology: Any = "one_peer_exponential",
        decay: float | Callable[[int], float] | None = None,
        timeout: timedelta | None = timedelta(minutes=30),
        *,
        sites: Sites | None = None,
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
        if not isinstance(sites, Sites | None):
            raise UsageError(f"sites must be a Sites(roster, identity=...), not {sites!r}.")
        super().__init__(
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            process_group_backend=process_group_backend,
            timeout=timeout if sites is None else _AS_LONG_AS_A_SITE_MAY_WAIT,
            start_method=start_method or ("fork" if _IS_INTERACTIVE else "popen"),
        )
        self._sites, self._ddp_kwargs["find_unused_parameters"] = sites, True
        self._site_group: SiteGroup | None = None
        settings = TrackingOptions(topology, decay, mixing, step_sizes, wire_bits, seed, adam_correction)
        self._tracking, self._limit = Tracking(settings, site_weights), timeout
        self._group: Group | None = None
        self._undo: ExitStack | None = None
        self._checkpoints: Checkpoints | None = None
        self._state_to_save: dict[str, Any] | None = None
        self._failed = self._uneven_evaluation = self._evaluating_batch = False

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

    @property
    def peer_group(self) -> Group:
        """The ranks, or a group of one where Lightning calls a collective before they start or in their launcher."""
        if self._group is not None and dist.is_initialized():
            return self._group
        return joined_processes(on_cpu=self.root_device.type == "cpu") if self.world_size > 1 else SingleProcess()

    @property
    def _is_alone(self) -> bool:
        """Whether this is a site's only device. It then keeps away from torch.distributed, even if that is running."""
        return self._sites is not None and self.world_size == 1

    @property
    def _agents(self) -> Group:
        """Those that exchange with each other: the sites, or else the ranks."""
        return self._site_group or self.peer_group

    # Start and end

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if isinstance(self._launcher, _MultiProcessingLauncher):
            self._launcher = _NotingLauncher(self, self._start_method)  # type: ignore[arg-type]
        if self._sites is not None:
            has_others = self.num_processes * self.num_nodes > 1
            self._launcher = RejoiningLauncher(self._sites, self._launcher if has_others else None)

    def setup_environment(self) -> None:
        trainer = self._module.trainer
        if self._layer_sync is not None:
            raise UsageError(
                "WGT cannot use sync_batchnorm, which is a global step. It mixes BatchNorm's buffers itself."
            )
        if getattr(trainer, "_val_check_time_interval", None) is not None and (self.world_size > 1 or self._sites):
            raise UsageError(
                "WGT cannot use a time as val_check_interval, since the ranks' clocks would choose different steps. "
                "Give a number of batches."
            )
        super().setup_environment()
        self._failed = self._uneven_evaluation = False
        group, undo = self._group, self._undo = self.peer_group, ExitStack()
        if self._is_alone:
            undo.enter_context(
                patched(trainer._accelerator_connector, "_AcceleratorConnector.use_distributed_sampler", False)
            )
        plain_io = type(self.checkpoint_io) is TorchCheckpointIO
        if not isinstance(self._launcher, RejoiningLauncher):
            checkpoints = Checkpoints(self.checkpoint_io, group, plain_io=plain_io)
        elif trainer.state.fn == "fit" and not self._launcher.ends_alone:
            self._site_group, checkpoints = self._launcher.join(trainer, group, undo, plain_io=plain_io)
            undo.callback(self._leave_the_sites)
            group = self._site_group
        else:  # A site evaluates and predicts by itself.
            return
        self._checkpoints, resume_start = checkpoints, trainer._checkpoint_connector.resume_start

        def resume(path: Any = None, weights_only: bool | None = None) -> None:
            resume_start(
                checkpoints.agree_on(str(path) if path else None, weights_only),
                weights_only if path or self._sites else True,
            )

        undo.enter_context(patched(trainer._checkpoint_connector, "_CheckpointConnector.resume_start", resume))
        self._tracking.attach(trainer, group, undo)
        group.require_same(
            "settings", agreement.trainer_facts(trainer, as_site=self._sites is not None) | self._tracking.facts()
        )

    def _leave_the_sites(self) -> None:
        self._site_group = self._checkpoints = None

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        if self._is_alone:
            return
        assert self.cluster_environment is not None
        address = self.cluster_environment.main_address, self.cluster_environment.main_port
        if not dist.is_initialized() and (
            store := rendezvous.store_at(address, self.global_rank, self.world_size, self._limit)
        ):
            os.environ.update(MASTER_ADDR=address[0], MASTER_PORT=str(address[1]))
            dist.init_process_group(
                self._get_process_group_backend(),
                store=store,
                rank=self.global_rank,
                world_size=self.world_size,
                timeout=self._timeout,
                device_id=None if self.root_device.type == "cpu" else self.root_device,
            )
            if self.root_device.type == "cuda":  # Lightning does this for a group that it starts itself.
                atexit.register(_destroy_dist_connection)
        super().setup_distributed()

    def setup(self, trainer: L.Trainer) -> None:
        assert self._undo is not None
        group, fitting = self._agents, trainer.state.fn == "fit"
        if self._sites is None:
            self._undo.enter_context(group.watched(self._limit))
        Strategy.setup(self, trainer)  # DDPStrategy.setup is skipped, because it would wrap the model in DDP.
        group.require_same("models", agreement.model_facts(self._module, self.optimizers if fitting else []))
        group.require_same("data", agreement.data_facts(trainer))
        for optimizer in self.optimizers if fitting else []:
            check_optimizer(optimizer, loss_is_scaled=getattr(self.precision_plugin, "scaler", None) is not None)
        if self._tracking.resumed is None:
            averaging.copy_from_first_rank(self._module, group)
        else:
            averaging.put_back(self._module, self._tracking.resumed["weights"])

    def _setup_model(self, model: Any) -> Any:
        """The devices of one site are one agent, so they all-reduce their gradients."""
        return super()._setup_model(model) if self._site_group and self.world_size > 1 else model

    def on_train_start(self) -> None:
        if isinstance(self._checkpoints, SiteCheckpoints):
            trainer = self._module.trainer
            self._agents.require_same("data", {"having no validation": trainer.fit_loop.epoch_loop.val_loop.skip})
            self._checkpoints.save_the_start(trainer.save_checkpoint)

    def on_exception(self, exception: BaseException) -> None:
        if not self._tracking.all_stop_on(exception):
            self._failed = True
            self.peer_group.report_failure(exception)

    def teardown(self) -> None:
        undo, self._undo = self._undo, None
        with undo or nullcontext():
            if undo is not None and not self._failed:
                self._tracking.finish()
        super().teardown()

    # Steps

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        with self._tracking.run.stepping(optimizer) if self._tracking.run else nullcontext():
            return super().optimizer_step(optimizer, closure, model, **kwargs)

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self._module.trainer
        if ends_alone(trainer):
            return dataloader
        if shards_loaders(trainer) and self.world_size > 1:
            loaders.require_one_dataset_if_sharded(dataloader, self.peer_group, compare_records=trainer.training)
        lengths = (self._agents if trainer.training else self.peer_group).all_gather(loaders.length_of(dataloader))
        if not trainer.training:
            self._uneven_evaluation |= len(set(lengths)) > 1
            return dataloader
        self._tracking.data_order.before_opening(dataloader)
        # DPSGD's loader counts patients, where it has them. The number of their images must not reach the peers.
        size = getattr(dataloader, "units", 0) or loaders.length_of(getattr(dataloader, "dataset", None))
        self._tracking.records = size or 0
        if len(set(lengths)) == 1:
            return dataloader
        if not all(lengths):
            raise UsageError(
                f"The ranks' training loaders have the lengths {lengths}. Each site needs at least one batch."
            )
        return loaders.Cycled(dataloader, max(lengths))

    # Evaluation

    def on_validation_end(self) -> None:
        self._tracking.use_own_weights()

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

    def lightning_module_state_dict(self) -> dict[str, Any]:
        tracking, was_averaged = self._tracking, self._tracking.uses_average
        tracking.use_average()
        state = super().lightning_module_state_dict()
        if tracking.run is not None:  # The parameters go back to this rank's own values before the file is written.
            state.update({name: value.clone() for name, value in state.items() if isinstance(value, torch.Tensor)})
        self._state_to_save = tracking.own_state()
        if not was_averaged:
            tracking.use_own_weights()
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        own, self._state_to_save = self._state_to_save, None
        if self._checkpoints is None or not (dist.is_initialized() or self._site_group):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        resumable = all(self._agents.all_gather(own is not None and "optimizer_states" in checkpoint))
        self._checkpoints.save(checkpoint, own if resumable else None, str(filepath), storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if self._checkpoints is None or not (dist.is_initialized() or self._site_group):
            return super().load_checkpoint(checkpoint_path, weights_only)
        resuming = self._module.trainer.state.fn == "fit"
        checkpoint = self._checkpoints.load(str(checkpoint_path), weights_only, resuming=resuming)
        own = checkpoint.pop("wgt_rank", None)
        self._tracking.resumed = own if resuming else None
        return checkpoint

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._checkpoints is None:
            super().remove_checkpoint(filepath)
        else:
            self._checkpoints.remove(str(filepath))

    # Lightning's global collectives

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_alone:
            with self.peer_group.waiting():
                super().barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        obj = (
            self.peer_group.broadcast(obj, src) if self.root_device.type == "cpu" else self._broadcast_placed(obj, src)
        )
        # Paths are each site's own, but Lightning's timers broadcast a yes or no that all sites must follow.
        return any(self._site_group.all_gather(obj)) if self._site_group and isinstance(obj, bool) else obj

    def _broadcast_placed(self, obj: Any, src: int) -> Any:
        """A tensor that was on the sender's device arrives on this rank's, and one from the CPU stays on the CPU."""
        own = obj if self.peer_group.rank == src else None
        obj, were_on_cpu = self.peer_group.broadcast(
            (own, [t.is_cpu for t in tree_leaves(own) if torch.is_tensor(t)]), src
        )
        if self.peer_group.rank == src or all(were_on_cpu):
            return obj
        stays = iter(were_on_cpu)
        return tree_map_only(torch.Tensor, lambda tensor: tensor if next(stays) else tensor.to(self.root_device), obj)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decision = super().reduce_boolean_decision(decision, all)
        votes = self._site_group.all_gather(decision) if self._site_group else [decision]
        return False not in votes if all else True in votes

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        with self.peer_group.waiting():
            return tensor if self._is_alone else super().all_gather(tensor, group, sync_grads)

    def reduce(self, tensor: torch.Tensor, group: Any = None, reduce_op: Any = "mean") -> torch.Tensor:
        if self._uneven_evaluation and self._evaluating_batch:
            raise UsageError(
                "The sites have different numbers of evaluation batches, so a metric cannot be synced at each step. "
                "Log it with on_step=False, or with sync_dist=False."
            )
        if self._is_alone:
            return tensor
        with self.peer_group.waiting():
            # Lightning asks a back end that is not named "gloo" for a mean, which gloo cannot take of integers.
            is_mean = isinstance(reduce_op, str) and reduce_op.lower() in ("mean", "avg")
            if is_mean and torch.is_tensor(tensor) and tensor.is_cpu and dist.is_initialized():
                return tensor.copy_(super().reduce(tensor, group, "sum") / dist.get_world_size(group))
            return super().reduce(tensor, group, reduce_op)


def sites_in(trainer: Any) -> SiteGroup | None:
    """The other institutions, while the Trainer is fitting with them."""
    return trainer.strategy._site_group if isinstance(trainer.strategy, WGTStrategy) else None


def tracking_of(trainer: Any) -> Tracking | None:
    return trainer.strategy._tracking if isinstance(trainer.strategy, WGTStrategy) else None


def ends_alone(trainer: Any) -> Sites | None:
    """This site, if its fit takes no step, and only runs its last hooks on the model that all sites had finished."""
    launcher = trainer.strategy.launcher
    return trainer.strategy._sites if isinstance(launcher, RejoiningLauncher) and launcher.ends_alone else None


WGTStrategy.register_strategies(StrategyRegistry)
