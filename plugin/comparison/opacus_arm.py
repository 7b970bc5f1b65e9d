"""The `opacus` arm: DP-SGD by Opacus's own `PrivacyEngine`, under the same Trainer and attacks as the other arms.

It has the model, steps, optimiser, schedule, clipping norm and weight averaging of the arm `dpsgd`. Opacus's PRV
accountant sets the noise, which is raised where the noisy count, a head's statistics and the calibration need their
share of the budget. Each step also goes in a ledger. The loss is the plain cross-entropy of the logits, because Opacus
runs on whole batches, in which a user's step could mix records.
"""

import copy
import logging
import math
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.nn.functional import batch_norm, cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from lightning_wgt.audit.membership import as_targets
from lightning_wgt.audit.real_images import has_batch_hooks
from lightning_wgt.data.images import ImageSet, unit_of
from lightning_wgt.data.records import blank, image_and_label, places_in, with_fields
from lightning_wgt.dpsgd import calibration, head_statistics
from lightning_wgt.dpsgd.account import Account, Options
from lightning_wgt.dpsgd.calibrating import Calibration, planned_together
from lightning_wgt.dpsgd.head_statistics import Units
from lightning_wgt.dpsgd.loaders import inferred_in
from lightning_wgt.dpsgd.module_setup import pretrained_in, set_new_variances
from lightning_wgt.dpsgd.plan import Epoch, Sampling
from lightning_wgt.errors import UsageError
from lightning_wgt.logits import Logits, after_batch_hooks
from lightning_wgt.patches import patched
from lightning_wgt.peers.group import SingleProcess
from lightning_wgt.privacy.events import Budget, GaussianEvent
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.secret_seeds import generators_in, secretly_seeded
from lightning_wgt.privacy.statements import about_opacus
from lightning_wgt.randomness import seeded
from lightning_wgt.tasks import CLASSIFICATION, MULTILABEL
from lightning_wgt.trainers import changes_undone

_MODES = ("hooks", "ew", "functorch")
"""Hooks are Opacus's default. Expanded weights take the in-place operations of torchvision's ResNets, and functorch
takes timm's ConvNeXt, for which the hooks give wrong gradients.
"""
_MOST_IMAGES, _MOST_GRADIENT_VALUES = 128, 2**28


class OpacusSGD(L.Callback):
    """Opacus samples, clips, adds noise and chooses how much. The module's optimiser and schedule take the step.

    The guarantee covers one image. It assumes that Opacus's gradient for an image depends on no other image, which
    `gradient_mode` tries out, and that torch's generator cannot be predicted without its seed.
    """

    def __init__(self, options: Options) -> None:
        self._account, self._session = Account(options), ExitStack()

    @property
    def statement(self) -> str:
        account = self._account
        return f"{account.statement(has_patients=False)} {about_opacus(account.steps_taken, self._event)}"

    def state_dict(self) -> dict[str, Any]:
        return self._account.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._account.load(state_dict)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._account.begin(SingleProcess(), Path(trainer.default_root_dir))
        self._session.enter_context(patched(trainer.strategy, "Strategy.process_dataloader", self._poisson))
        self._session.enter_context(patched(trainer.strategy, "Strategy.training_step", self._keep))
        # The batch hooks could mix records, so the loader has run them on each record alone.
        self._session.enter_context(patched(trainer.strategy, "Strategy.batch_to_device", self._in_the_module_s_form))
        hook = "LightningModule._on_before_batch_transfer"
        self._session.enter_context(patched(pl_module, hook, lambda batch, *_, **__: batch))
        self._trainer: Any = trainer

    def on_train_start(self, trainer: L.Trainer, pl_module: Any) -> None:
        account, steps, sampling = self._account, int(trainer.estimated_stepping_batches), self._sampling
        if not trainer.global_step:
            set_new_variances(pl_module)
        network = self._logits = _with_fixed_statistics(Logits(pl_module, self._pairs.form, shares_parameters=True))
        account.pretrained = pretrained_in(network)
        account.caveats |= inferred_in(self._loader.dataset)
        mode = gradient_mode(network, tuple(image_and_label(self._pairs.form)[0].shape[1:]))
        heads = head_statistics.heads_in(network)
        self._calibration = Calibration.wanted(trainer, account.options, lambda: self._pairs.form, has_hooks=False)
        shares, self._rate = planned_together(
            self._calibration, SingleProcess(), account.options.budget, sampling.records, 1
        )
        weights = sum(head.linear.weight.numel() for head in heads)
        least, self._ledger = account.open(SingleProcess(), sampling, steps, weights, shares=shares)
        self._shares = least.calibration_shares
        self._unmeasured, self._left = [head for head in heads if not head.has_statistics], steps - account.steps_taken
        trainer.should_stop = self._left <= 0
        # Opacus would take the rate and the divisor from the true size, so it is shown a data set of the planned one.
        planned = DataLoader(TensorDataset(torch.zeros(sampling.records)), self._loader.batch_size)
        self._network, self._optimizer = _made_private(
            _sharing_parameters(network).train(), trainer.optimizers[0], planned, steps, self._ledger.budget,
            least.max_grad_norm, mode,
        )  # fmt: skip
        # Opacus rounds this down, which at batch size 1 can give 0.
        self._optimizer.expected_batch_size = sampling.rate * sampling.records
        # Opacus's accountant knows nothing of the count or the head's statistics, and both must allow the whole run.
        self._optimizer.noise_multiplier = max(self._optimizer.noise_multiplier, least.noise_multiplier)
        self._event, self._is_first_step = GaussianEvent(self._optimizer.noise_multiplier, sampling.rate), True
        # Opacus's hooks need no gradient for the images, and torch warns of hooks that get none.
        self._session.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        # Samples, noise and dropout all come from the global generators, whose seed is known up to here.
        owners = (network, self._network, pl_module, self._trainer.datamodule, self._pairs.dataset)
        held = [generator for owner in owners for generator in generators_in(owner)]
        self._session.enter_context(secretly_seeded(secrets.randbits(256), held))

    def _before_the_first_step(self, network: nn.Module) -> None:
        self._is_first_step = False
        self._account.pay_for_the_count()
        for head in self._unmeasured:  # Opacus has no such step, so this one is ours.
            images = (batch for batch, _ in DataLoader(self._pairs, _MOST_IMAGES))
            features, events = (
                head_statistics.inputs_of(head, network, images),
                head_statistics.events_for(self._ledger.budget),
            )
            measure = head_statistics.privately(
                events, self._ledger, NoiseSource(), self._sampling.records, SingleProcess(), features.device
            )
            labels = torch.tensor(self._trainer.datamodule.training_images().labels)
            head_statistics.set_statistics(head, [Units.of(head, features, labels)], measure)
        self._ledger.fits(self._event, self._left)  # The ledger remembers this, and need not ask at each step.

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: Any, optimizer: Any) -> None:
        """Leave the noisy mean of the sample's clipped gradients in each parameter's `grad`."""
        from opacus.utils.batch_memory_manager import BatchMemoryManager

        if self._is_first_step:
            self._before_the_first_step(self._logits)
        self._ledger.record("step", self._event)
        self._left -= 1
        trainer.should_stop = self._left <= 0  # Steps that a crash lost stay spent.
        (images, labels), private = image_and_label(self._batch), self._optimizer
        task, smoothing = self._trainer.datamodule.training_images().task, pl_module.hparams.get("label_smoothing", 0.0)
        # Opacus holds a whole gradient for each image, so a large model takes fewer images at a time.
        at_a_time = min(_MOST_IMAGES, max(1, _MOST_GRADIENT_VALUES // sum(p.numel() for p in private.params)))
        positions: Any = range(len(images))
        sample = DataLoader(positions, batch_sampler=[positions], collate_fn=list)
        with BatchMemoryManager(data_loader=sample, max_physical_batch_size=at_a_time, optimizer=private) as pieces:
            for rows in pieces:
                private.zero_grad()
                if rows:
                    task.loss(self._network(images[rows]), as_targets(labels[rows], images[rows]), smoothing).backward()
                else:  # Not every layer can take an empty sample, whose step is noise alone.
                    for parameter in private.params:
                        parameter.grad_sample = parameter.new_zeros(0, *parameter.shape)
                private.pre_step()

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *args: Any) -> None:
        self._calibrate_if_finished()

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._calibrate_if_finished()
        self._session.close()

    def _calibrate_if_finished(self) -> None:
        """Opacus does not calibrate, so this step is ours, as in the arm that it is compared with."""
        if (own := self._calibration) is not None and self._left <= 0 and self._account.owes_a_calibration:
            (chosen,) = (noise := NoiseSource()).poisson_sample(len(self._pairs), self._rate)
            records = DataLoader(Subset(self._pairs, chosen.tolist()))
            answers = own.answers_of(map(self._in_the_module_s_form, records), noise)
            self._account.pay_for_the_count()
            events, alone = (
                calibration.events_for(self._ledger.budget, self._shares),
                (SingleProcess(), torch.device("cpu")),
            )
            measure = head_statistics.privately(events, self._ledger, noise, self._sampling.records, *alone)
            own.set_to(own.point(answers, measure, self._shares, self._rate), self._account)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._session.close()

    def _poisson(self, loader: Any) -> Any:
        """Make Opacus's Poisson loader directly, because Lightning needs it before the engine can be set up."""
        size = self._account.size_for(SingleProcess(), len(loader.dataset), NoiseSource(), has_sites=False)
        self._sampling, steps = planned_epoch(Sampling.of(size, loader.batch_size, 1, "record"), loader.batch_size)
        self._loader, self._pairs = loader, _Pairs(loader, self._trainer)
        with _opacus() as opacus:
            poisson = opacus.data_loader.DPDataLoader(self._pairs, sample_rate=self._sampling.rate)
        poisson.batch_sampler.steps = steps  # Opacus may round this one short.
        return poisson

    def _in_the_module_s_form(self, batch: Any, *_: Any, **__: Any) -> Any:
        form, device = self._pairs.form, self._trainer.strategy.root_device
        return with_fields(form, dict(zip(places_in(form), (part.to(device) for part in batch), strict=True)))

    def _keep(self, batch: Any, *args: Any) -> torch.Tensor:
        """Stands in for the training step, with a loss that gives no parameter a gradient."""
        self._batch = batch
        return torch.zeros((), requires_grad=True)


class _Pairs(Dataset[Any]):
    """A loader's records, each collated and passed through the batch hooks by itself."""

    def __init__(self, loader: Any, trainer: Any) -> None:
        self.dataset, self._collate, self._trainer = loader.dataset, loader.collate_fn, trainer
        with seeded(0):
            self.form = blank(self._batch(0), 0)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        if type(self.dataset) is ImageSet and not has_batch_hooks(self._trainer):
            return self.dataset[index]
        return tuple(part[0] for part in image_and_label(self._batch(index)))

    def _batch(self, index: int) -> Any:
        module, device = self._trainer.lightning_module, self._trainer.strategy.root_device
        batch = self._collate([self.dataset[index]])
        # A hook that kept something of one record would pass it on to the next, or into the weights without noise.
        with changes_undone(self._trainer) if has_batch_hooks(self._trainer) else nullcontext():
            return after_batch_hooks(module, self._trainer, batch, device)


class _FixedStatistics(nn.Module):
    """BatchNorm with its stored statistics. Opacus refuses a layer that holds both those and weights."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self._statistics, self._eps = (norm.running_mean, norm.running_var), norm.eps
        self.affine = _Affine(norm.weight, norm.bias) if norm.affine else nn.Identity()
        self.after = nn.Sequential(*norm.children())  # timm's layer holds its activation.

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        mean, variance = (own.to(inputs) for own in self._statistics)
        # A ResNet goes on in place, which Opacus's hook on the output does not allow.
        return self.after(self.affine(batch_norm(inputs, mean, variance, eps=self._eps)).clone())


class _Affine(nn.Module):
    def __init__(self, weight: nn.Parameter, bias: nn.Parameter) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (inputs.movedim(1, -1) * self.weight + self.bias).movedim(-1, 1)


def _with_fixed_statistics(network: nn.Module) -> nn.Module:
    for name, layer in network.named_children():
        has_buffers = isinstance(layer, _BatchNorm) and "running_mean" in dict(layer.named_buffers())
        setattr(network, name, _FixedStatistics(layer) if has_buffers else _with_fixed_statistics(layer))
    return network


def planned_epoch(own: Sampling, batch_size: int, *_: Any) -> Epoch:
    """Opacus's rate is one over the number of batches."""
    batches = math.ceil(own.records / batch_size)
    return Epoch(own.at_rate(1 / batches), batches)


def check(network: nn.Module | None, images: ImageSet, budget: Budget, sample_rate: float, steps: int) -> None:
    images.task.require_among((CLASSIFICATION, MULTILABEL), "The arm opacus", "Leave it out of --arms.")
    if unit_of(images) == "patient":
        raise UsageError(
            "The data names patients, but Opacus's guarantee covers single images. Leave opacus out of --arms: dpsgd "
            "covers whole patients. --patients none makes each image its own unit."
        )
    if network is not None:  # A user's own module is tried in a rehearsal.
        gradient_mode(network, images.image_shape)
    require_reachable(budget, sample_rate, steps)


def gradient_mode(network: nn.Module, image_shape: tuple[int, ...]) -> str:
    """The first of Opacus's modes that gives each image its own gradient in this network."""
    for mode in _MODES:
        with _opacus() as opacus, seeded(0), suppress(Exception):  # Opacus fails with many unrelated types.
            if _is_right(opacus, copy.deepcopy(network).cpu(), torch.rand(3, *image_shape), mode):
                return mode
    raise UsageError(
        "Opacus cannot compute each image's gradient in this model. Choose another --model, or leave opacus out of "
        "--arms."
    )


def require_reachable(budget: Budget, sample_rate: float, steps: int) -> None:
    with _opacus() as opacus:
        try:
            opacus.accountants.utils.get_noise_multiplier(
                sample_rate=sample_rate, steps=steps, accountant="prv", **_target(budget)
            )
        except (ValueError, RuntimeError) as error:
            raise UsageError(
                f"Opacus finds no noise for ε = {budget.epsilon:g} and δ = {budget.delta:g} ({error}). Choose another "
                "budget, or leave opacus out of --arms."
            ) from error


def _target(budget: Budget) -> dict[str, float]:
    """By default Opacus may leave 0.02 of ε unused, which would be much of a small budget."""
    slack = min(max(budget.epsilon / 100, 0.001), 0.01)
    return {
        "target_epsilon": budget.epsilon, "target_delta": budget.delta, "epsilon_tolerance": slack, "eps_error": slack
    }  # fmt: skip


def _is_right(opacus: Any, network: nn.Module, images: torch.Tensor, mode: str) -> bool:
    """Compare with autograd. Opacus assumes one input row for each image in every layer, and else errs silently."""
    labels, parameters = torch.arange(len(images)) % 2, [p for p in network.parameters() if p.requires_grad]
    for parameter in parameters:  # A layer that starts at zero would hide all gradients before it.
        parameter.data += 0.01 * torch.randn_like(parameter)
    opacus.validators.ModuleValidator.validate(network.train(), strict=True)
    private = opacus.grad_sample.wrap_model(_sharing_parameters(network), grad_sample_mode=mode)
    cross_entropy(private(images), labels).backward()
    private.zero_grad()
    # Dropout must be off for the comparison, but Opacus watches only layers that are in training mode.
    for layer in (*network.modules(), *private.modules()):
        layer.training = next(layer.parameters(recurse=False), None) is not None
    cross_entropy(private(images), labels).backward()
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        true = torch.autograd.grad(cross_entropy(network(image[None]), label[None]), parameters)
        wanted = torch.cat([gradient.flatten() for gradient in true])
        found = torch.cat([vars(parameter)["grad_sample"][row].flatten() for parameter in parameters])
        if not (found - wanted).norm() <= 0.01 * wanted.norm():
            return False
    return all(len(vars(parameter)["grad_sample"]) == len(images) for parameter in parameters)


def _made_private(
    network: nn.Module, optimizer: Any, loader: Any, steps: int, budget: Budget, max_grad_norm: float, mode: str
) -> tuple[nn.Module, Any]:
    with _opacus() as opacus:
        # Opacus turns epochs into steps by rounding down, and the extra half step keeps it from losing one.
        return opacus.PrivacyEngine().make_private_with_epsilon(
            module=network, optimizer=optimizer, data_loader=loader, epochs=(steps + 0.5) / len(loader),
            max_grad_norm=max_grad_norm, grad_sample_mode=mode, **_target(budget),
        )[:2]  # fmt: skip


def _sharing_parameters(network: nn.Module) -> nn.Module:
    """Opacus puts its hooks on this copy, so the network that is attacked and saved stays a plain one."""
    return copy.deepcopy(network, {id(parameter): parameter for parameter in network.parameters()})


@contextmanager
def _opacus() -> Iterator[Any]:
    """Import Opacus, silence its warnings, and keep its import from adding a handler to the root logger."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)  # `logging.basicConfig` leaves a logger alone that has a handler.
    try:
        import opacus
    finally:
        logging.root.removeHandler(placeholder)
    logging.getLogger("opacus.data_loader").setLevel(logging.ERROR)  # It reports empty samples.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield opacus
