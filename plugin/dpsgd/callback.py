"""DP-SGD from Lightning's hooks."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_wgt.dpsgd import trainer_checks
from lightning_wgt.dpsgd.account import Account, Covered, Options
from lightning_wgt.dpsgd.fit import PrivateFit
from lightning_wgt.dpsgd.loaders import patient_keys
from lightning_wgt.dpsgd.plan import Size
from lightning_wgt.errors import UsageError, notify, require_count, require_positive
from lightning_wgt.peers.distributed import joined_processes
from lightning_wgt.peers.sites import identity_of
from lightning_wgt.privacy.cohort import cohort_for_a_run
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.statements import GIVEN
from lightning_wgt.trainers import group_of, metrics_kept_local, shards_loaders
from lightning_wgt.weights import note_the_end
from lightning_wgt.wgt.strategy.strategy import ends_alone, sites_in


class DPSGD(L.Callback):
    """Train an unedited module with DP-SGD, spending at most `epsilon` over the Trainer's planned steps.

    The training loader is replaced by Poisson sampling with the same expected batch size. The collate function, the
    batch hooks and `training_step` run on one record at a time, or on one patient's, so they cannot mix records. On
    several ranks, each clips and noises before it sends anything, and keeps a ledger of its own. If the module has a
    `LinearHead`, as a pretrained `Classifier` does, a part of the budget goes to that layer's statistics.

    Args:
        epsilon: The budget for each record, or for each patient.
        delta: The δ at which ε is stated.
        max_grad_norm: The bound on each record's or patient's gradient.
        groups: The patient of each record of the training data set. The batch size then counts patients, and the step
            sees up to 16 images of one patient as its batch. Data that names its patients needs no argument.
        ledger_dir: Where ledgers are kept. By default `privacy_ledgers` in the Trainer's root folder.
        share_metrics: Let logged metrics of a site's own data reach other ranks. They are outside ε. Without it, on
            several hosts or where each rank has its own data, metrics stay on their rank, and `all_gather` and whatever
            steers by a metric are refused.
        insecure_seed: Makes noise and sampling repeatable, for tests. The result is then not private.
        cohort: A `Cohort`, or its folder, that all planned steps are charged to before the first is taken.
        pooled: Under `WGTStrategy(sites=...)`, let the sites share one dose of noise. The guarantee then assumes that
            no more of them collude than the roster allows.
        public_size: Your own public figure for the number of records, or of patients, at this site. The run is then
            planned for it. By default the plan follows from a count with noise, which takes a hundredth of the budget.
            The figure need not be exact, and must not be computed from the data.
        balance: Let every class count equally, however rare. The classes are counted with noise, on a twenty-fifth of
            the budget. This takes the place of class weights and of a `WeightedRandomSampler`. The module needs one
            output for each class, or a single one for two. No class is scaled down by more than a factor of 20.
        calibrate: After the last step, set a classifier's temperature and thresholds, and write them into its last
            layer, which must be a `LinearHead` or an `nn.Linear` with a bias. The highest logit then counts all classes
            equally. By default this is done for a module with a `LinearHead`. It takes 3 to 18% of the budget, the more
            the fewer patients there are. A fit that stops before its last planned step is not calibrated until it is
            resumed and finished.
        sensitivity: Set the threshold so that this share of a class is recognised, as in `{1: 0.9}` for class 1. For
            multi-label data it may name several findings, or be one number for all. It takes up to 10% more of the
            budget.

    It logs `epsilon`. Shares of the budget are shares of μ², where 1/μ is the noise multiplier of one Gaussian
    mechanism that would spend all of it.

    Since the step sees one record at a time, some code changes its meaning:

    - Logged numbers, torchmetrics and the step's output are collected for each record, and passed on once for the
      batch.
    - torch draws random numbers anew for each record. NumPy and Python give all records of a batch the same draws.
    - A write to a buffer or a parameter in the step is thrown away, and a gradient hook on a parameter has no effect.
      Spectral normalisation keeps working.
    - `on_train_batch_start` and `on_train_batch_end` see the whole batch, but cannot change what the step gets.
    - Lightning's collectives in the step answer with this rank's own values.
    - `OneCycleLR` is stretched to the planned steps, and `gradient_clip_val` is applied after the noise.
    - BatchNorm uses its stored statistics, which never learn from the data.

    These are refused:

    - Custom samplers, a weighted one without `balance`, `RandomSampler(num_samples=...)`, iterable data sets and
      records that are listed twice, because every record must have the same chance of being drawn.
    - A loss that uses values from earlier calls, a scheduler that the step advances, and a buffer that a hook changes,
      because one record would change the gradients of others.
    - Manual optimisation, `16-mixed`, LBFGS, and `torch.distributed` in the step, because they act on values that have
      no noise.
    - A changing accumulation, stochastic weight averaging, and the batch size and learning rate finders, because they
      use batches that were not planned for.
    - `torch.compile` and lazy layers without a shape, because their parameters cannot be followed.
    """

    def __init__(
        self,
        epsilon: float,
        delta: float = 1e-5,
        max_grad_norm: float = 1.0,
        *,
        groups: Sequence[str | int] | None = None,
        ledger_dir: str | os.PathLike[str] | None = None,
        share_metrics: bool = False,
        insecure_seed: int | None = None,
        cohort: str | os.PathLike[str] | None = None,
        pooled: bool = False,
        public_size: int | None = None,
        balance: bool = False,
        calibrate: bool | None = None,
        sensitivity: float | Mapping[int, float] | None = None,
    ) -> None:
        require_positive("max_grad_norm", max_grad_norm)
        self._patients = None if groups is None else patient_keys(groups)
        folder = None if ledger_dir is None else Path(ledger_dir)
        budget, cohort = Budget(epsilon, delta), cohort_for_a_run(cohort, insecure_seed)
        for name, value in (("pooled", pooled), ("balance", balance), ("calibrate", calibrate or False)):
            if not isinstance(value, bool):
                raise UsageError(f"{name} must be True or False, not {value!r}.")
        for share in sensitivity.values() if isinstance(sensitivity, Mapping) else [sensitivity]:
            if sensitivity is not None and not (isinstance(share, float) and 0 < share < 1 and calibrate is not False):
                raise UsageError(f"A sensitivity lies between 0 and 1, and needs calibrate. It is {sensitivity!r}.")
        if public_size is not None:
            require_count("public_size", public_size)
        size = None if public_size is None else Size(int(public_size), GIVEN)
        options = Options(budget, float(max_grad_norm), folder, cohort, insecure_seed is None, pooled, size, balance)
        self._account = Account(replace(options, calibrate=calibrate, sensitivity=sensitivity))
        self._share_metrics, self._insecure_seed = share_metrics, insecure_seed
        self._session: ExitStack | None = None
        self._fit: PrivateFit | None = None
        self._site_local: bool | None = None

    @property
    def spent(self) -> float:
        """The ε that this site has used so far."""
        return self._account.spent

    @property
    def statement(self) -> str:
        """The guarantee in words: ε, δ, the unit, and what was treated as public."""
        return self._account.statement(has_patients=self._patients is not None)

    @property
    def covered(self) -> Covered:
        return self._account.covered(has_patients=self._patients is not None)

    @property
    def patient_keys(self) -> Any:
        return self._patients

    @property
    def dpsgd_options(self) -> Options:
        """By this the strategy "wgt" knows that the Trainer's run is private."""
        return self._account.options

    def state_dict(self) -> dict[str, Any]:
        return self._account.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._account.load(state_dict)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        self._session = ExitStack()
        if stage != "fit" or ends_alone(trainer):
            self._keep_metrics_local(trainer)
            return
        if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or "DeepSpeed" in type(strategy).__name__:
            raise UsageError(f"DPSGD cannot run under {type(strategy).__name__}. Use one device, 'ddp' or 'wgt'.")
        trainer_checks.check_module(trainer, pl_module)
        group, sites = group_of(trainer), sites_in(trainer)
        if self._account.options.pooled and sites is None:
            raise UsageError(
                "DPSGD(pooled=True) shares its noise among sites. Give the Trainer WGTStrategy(sites=...)."
            )
        if (processes := joined_processes().size) > group.size:
            notify(
                f"This script runs in {processes} processes, so each trains a model of its own with DPSGD. "
                "Publish only one of them, or their ε add up."
            )
        self._account.begin(sites or group, Path(trainer.default_root_dir) / "privacy_ledgers")
        seed = self._insecure_seed
        if seed is not None:
            notify("DPSGD has an insecure_seed, so its noise can be predicted and this run is not private.")
            seed = (seed * sites.size + sites.rank if sites else seed) * trainer.world_size + trainer.global_rank
        noise = NoiseSource(seed)
        self._fit = PrivateFit(trainer, self._account, noise, self._session, self._patients)

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if ends_alone(trainer):
            return
        self._running.prepare()
        self._site_local = self._running.has_sites and not sites_in(trainer)
        # Metrics never leave a roster's site, but decisions to stop or to save do.
        reaches_peers = not self._share_metrics if sites_in(trainer) else self._keep_metrics_local(trainer)
        trainer_checks.check_steering(trainer, reaches_peers=reaches_peers)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not ends_alone(trainer):
            self._running.start()

    def on_after_backward(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._running.clear_gradients()

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Any) -> None:
        self._running.release_gradient()

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.has_new_checkpoint = trainer.global_step > 0

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        # ε follows from the public plan alone, so syncing it sends nothing private.
        pl_module.log("epsilon", self.spent, prog_bar=True, sync_dist=True, reduce_fx="max")

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if sites := ends_alone(trainer):
            self._account.end_as_site(identity_of(sites).card.fingerprint)
        else:
            self._running.check_buffers()
        self._account.mark_finished()
        self._account.has_finished, self._account.final_weights = True, note_the_end(pl_module)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if self._session is not None:
            self._session.close()
        self._session = self._fit = None
        self._account.close(reports=trainer.local_rank == 0)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
        self._account.forget_if_unspent()

    @property
    def _running(self) -> PrivateFit:
        assert self._fit is not None
        return self._fit

    def _keep_metrics_local(self, trainer: L.Trainer) -> bool:
        unsharded = not shards_loaders(trainer)
        site_local = self._site_local or unsharded or trainer.num_nodes > 1
        if self._session is None or trainer.world_size == 1 or self._share_metrics or not site_local:
            return False
        self._session.enter_context(metrics_kept_local(trainer))
        self._session.enter_context(trainer_checks.gathering_refused(trainer.strategy))
        return True


def dpsgd_with(options: Options) -> DPSGD:
    """For `compare`, which draws the noisy count itself, since its recipe follows from that."""
    private = DPSGD(options.budget.epsilon, options.budget.delta)
    private._account = Account(options)
    return private
