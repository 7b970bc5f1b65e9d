"""DP-SGD from Lightning's hooks."""

import copy
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils._pytree import tree_leaves

from lightning_wgt import _peers
from lightning_wgt._patching import replaced
from lightning_wgt.dpsgd import sampling, trainer_checks
from lightning_wgt.dpsgd.account import Account
from lightning_wgt.dpsgd.per_sample import Recording, layers_with_statistics
from lightning_wgt.dpsgd.probe import Probe
from lightning_wgt.dpsgd.step import PrivateStep, set_gradients
from lightning_wgt.errors import BudgetExceededError, UsageError, notify
from lightning_wgt.privacy.events import Budget, require_positive
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.tracking.strategy import WGTStrategy


class DPSGD(L.Callback):
    """Train an unedited module with DP-SGD, spending at most `epsilon` over the Trainer's planned steps.

    The training loader is replaced by Poisson sampling with the same expected batch size. On several ranks, each
    clips and noises before it sends anything, and keeps a ledger of its own.

    Args:
        epsilon: The budget for each record.
        delta: The δ at which ε is stated.
        max_grad_norm: The bound on each record's gradient.
        ledger_dir: Where ledgers are kept. By default `privacy_ledgers` in the Trainer's root folder.
        share_metrics: Let logged metrics of a site's own data reach other ranks. They are outside ε.
        insecure_seed: Makes noise and sampling repeatable, for tests. The result is then not private.
    """

    def __init__(
        self,
        epsilon: float,
        delta: float = 1e-5,
        max_grad_norm: float = 1.0,
        *,
        ledger_dir: str | os.PathLike[str] | None = None,
        share_metrics: bool = False,
        insecure_seed: int | None = None,
    ) -> None:
        self._budget = Budget(epsilon, delta)
        require_positive("max_grad_norm", max_grad_norm)
        folder = None if ledger_dir is None else Path(ledger_dir)
        self._account = Account(self._budget, float(max_grad_norm), folder, secure=insecure_seed is None)
        self._share_metrics, self._insecure_seed = share_metrics, insecure_seed
        # Shared memory, so that the process that spawned or forked the ranks does not report 0.
        self._last_reported = torch.zeros((), dtype=torch.float64).share_memory_()
        self._session: ExitStack | None = None
        self._recording: Recording | None = None
        self._warned: set[str] = set()

    @property
    def spent(self) -> float:
        """The ε that this site has used so far."""
        return float(self._last_reported) if self._account.ledger is None else self._account.ledger.spent

    def state_dict(self) -> dict[str, Any]:
        return self._account.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._account.load(state_dict)
        self._last_reported.fill_(state_dict["spent"])

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        strategy = trainer.strategy
        if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or "DeepSpeed" in type(strategy).__name__:
            raise UsageError(f"DPSGD cannot run under {type(strategy).__name__}. Use one device, 'ddp' or 'wgt'.")
        trainer_checks.check_module(trainer, pl_module)
        self._account.begin(Path(trainer.default_root_dir) / "privacy_ledgers")
        seed = self._insecure_seed
        self._noise = NoiseSource(None if seed is None else seed * trainer.world_size + trainer.global_rank)
        if seed is not None:
            notify("DPSGD has an insecure_seed, so its noise can be predicted and this run is not private.")
        self._session = ExitStack()
        for name, wrapper in (
            ("process_dataloader", self._poisson),
            ("batch_to_device", self._transfer),
            ("training_step", self._step),
        ):
            self._session.enter_context(replaced(strategy, name, partial(wrapper, trainer, getattr(strategy, name))))

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        assert self._session is not None
        trainer.strategy.model = pl_module  # DistributedDataParallel would all-reduce the raw gradient.
        if held := list(layers_with_statistics(pl_module)):
            notify(
                f"DPSGD holds the statistics of {len(held)} BatchNorm layers fixed, such as {held[0]}, because they "
                "would learn from private data. When training from scratch, GroupNorm does better."
            )
        trainer.fit_loop.setup_data()
        if self._is_site_local(trainer):  # Before the sanity check logs anything.
            self._session.enter_context(trainer_checks.metrics_kept_local(trainer, pl_module))

    def _is_site_local(self, trainer: L.Trainer) -> bool:
        return trainer.world_size > 1 and not getattr(self, "_shared", False) and not self._share_metrics

    def _poisson(self, trainer: L.Trainer, process: Callable[[Any], Any], loader: Any) -> Any:
        if not trainer.training:
            return process(loader)
        with _peers.failing_together():
            dataset, batch_size = sampling.records_and_batch_size(loader)
        self._shared = sampling.shards(loader)
        sizes = _peers.gather_values(len(dataset))  # type: ignore[arg-type]
        sampling.check_sites(sizes, shared=self._shared)
        pieces, ranks = trainer.accumulate_grad_batches, trainer.world_size if self._shared else 1
        self._rate = min(1.0, batch_size * pieces * ranks / sizes[trainer.global_rank])
        self._expected_batch_size = self._rate * sizes[trainer.global_rank] / ranks
        if self._shared:
            dataset = sampling.own_share(dataset, trainer.global_rank, ranks, self._account.share_seed)
        steps = math.ceil(max(sizes) / (batch_size * pieces * ranks))
        self._loader = sampling.PoissonLoader(loader, dataset, self._rate, steps, pieces, self._noise)
        return process(self._loader)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise UsageError("DPSGD must know the length of the run to set its noise. Set max_epochs or max_steps.")
        trainer_checks.check_optimizers(trainer)
        trainer_checks.check_steering(trainer, reaches_peers=self._is_site_local(trainer))
        with _peers.failing_together():
            self._probe(trainer, pl_module)
        if trainer.global_step and not self._account.has_begun:
            notify("The checkpoint was trained without DPSGD. ε covers only the steps from here on.")
            steps = max(steps - trainer.global_step, 1)
        with _peers.failing_together():
            self._plan, ledger = self._account.open(
                trainer.global_rank, self._expected_batch_size, self._rate, int(steps)
            )
        self._private_step = PrivateStep(self._plan, ledger, self._noise)
        self._steps_left = min(_peers.gather_values(self._plan.steps - len(ledger.entries)))
        if self._steps_left <= 0 and not trainer.global_step:
            raise BudgetExceededError(
                "This DPSGD has spent its budget. Another run needs a new one, and their ε add up."
            )
        self._stop_at_the_budget(trainer, trainer.global_step)

    def _probe(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        try:
            twin = copy.deepcopy(pl_module)
        except Exception as error:
            raise UsageError(
                f"DPSGD checks a copy of the module before training, and copying it failed: {error!r}."
            ) from error
        twin.trainer = trainer
        vars(twin).update(log=lambda *_, **__: None, log_dict=lambda *_, **__: None)

        def loss(records: list[Any], batch_idx: int) -> torch.Tensor:
            batch = trainer.precision_plugin.convert_input(self._loader.collate(copy.deepcopy(records)))
            batch = twin._apply_batch_transfer_handler(twin._on_before_batch_transfer(batch), twin.device)
            twin.on_train_batch_start(batch, batch_idx)
            return trainer_checks.loss_of(twin, batch, batch_idx)

        trained = set(_trained(trainer))
        names = [name for name, parameter in pl_module.named_parameters() if parameter in trained]
        if len(names) < len(trained):
            raise UsageError("The optimiser holds a tensor that is not a parameter of the module. Register it there.")
        with replaced(trainer.strategy, "_lightning_module", twin):  # Lightning calls the batch hooks through it.
            findings = Probe(twin, names, self._loader.template, loss).run()
        self._loss_is_mean, self._probed_epoch = findings.loss_is_mean, trainer.current_epoch
        if set(findings.penalised) - self._warned:
            self._warned.update(findings.penalised)
            notify(
                f"The loss has a penalty term on {findings.penalised[0]} that belongs to no record, and DPSGD leaves "
                "it out. Use the optimiser's weight_decay."
            )

    def _transfer(self, trainer: L.Trainer, transfer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = transfer(*args, **kwargs)
        if trainer.training:
            self._batch_as_probed = _versions(batch)
        return batch

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.current_epoch != self._probed_epoch:  # Mixup may be set to begin in a later epoch.
            self._probe(trainer, pl_module)

    def _step(self, trainer: L.Trainer, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if self._recording is not None:
            raise UsageError(
                "DPSGD needs one forward and backward pass for each batch. Use an optimiser that takes one."
            )
        if _versions(batch) != self._batch_as_probed:
            raise UsageError(
                "A hook changed the batch in on_train_batch_start, where DPSGD cannot check it for mixup. "
                "Do that in on_after_batch_transfer or in training_step."
            )
        self._recording = Recording(trainer.lightning_module, _trained(trainer), max(self._loader.current.size, 1))
        output = training_step(batch, *args)
        if output is None:
            raise UsageError("DPSGD needs a loss for every batch: skipping one would depend on its records.")
        return output

    def on_after_backward(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        assert self._recording is not None
        scale = trainer.accumulate_grad_batches * (self._recording.size if self._loss_is_mean else 1)
        self._private_step.add(self._recording, self._loader.current, scale)
        self._recording.close()

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Any) -> None:
        if (self._rate, self._steps_left > 0) != (self._plan.sampling_rate, True):
            raise BudgetExceededError("This step was not planned for: the data changed size, or the budget is spent.")
        parameters = _trained(trainer)
        gradient = self._private_step.release(parameters)
        if not isinstance(trainer.strategy, WGTStrategy) and trainer.world_size > 1:
            torch.distributed.all_reduce(gradient.div_(trainer.world_size))
        set_gradients(parameters, gradient)
        self._steps_left -= 1
        self._stop_at_the_budget(trainer, trainer.global_step + 1)

    def _stop_at_the_budget(self, trainer: L.Trainer, steps_taken: int) -> None:
        if self._steps_left <= 0 and steps_taken < trainer.estimated_stepping_batches:
            notify(
                f"DPSGD stops training after step {steps_taken}: the budget of ε = {self._budget.epsilon:g} is spent."
            )
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        self._recording = None

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        pl_module.log("epsilon", self.spent, prog_bar=True, rank_zero_only=True)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self._recording is not None:
            self._recording.close()
        if self._session is not None:
            self._session.close()
        self._session = self._recording = None
        if trainer.local_rank == 0:
            self._last_reported.fill_(self.spent)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


def _trained(trainer: L.Trainer) -> list[torch.Tensor]:
    return [p for group in trainer.optimizers[0].param_groups for p in group["params"] if p.requires_grad]


def _versions(batch: Any) -> list[tuple[int, int]]:
    return [(id(leaf), leaf._version) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
