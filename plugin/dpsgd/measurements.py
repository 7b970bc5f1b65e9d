"""What DP-SGD measures with noise beside its steps. Each is collective, and takes one pass over the units."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lightning_wgt.data.records import image_and_label
from lightning_wgt.dpsgd import balance, calibration, head_statistics, target_range
from lightning_wgt.dpsgd.account import Account
from lightning_wgt.dpsgd.batches import Stack
from lightning_wgt.dpsgd.calibrating import Calibration
from lightning_wgt.dpsgd.sampling import PoissonLoader
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.logits import Logits
from lightning_wgt.models.linear_head import LinearHead
from lightning_wgt.models.regressor import TargetScale
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy.events import GaussianEvent
from lightning_wgt.privacy.ledger import Ledger
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.randomness import seeded
from lightning_wgt.wgt.strategy.strategy import tracking_of


@dataclass(frozen=True)
class Measurements:
    """Hosts may round differently, so all take the first one's result."""

    trainer: Any
    account: Account
    ledger: Ledger
    noise: NoiseSource
    group: Group
    loader: PoissonLoader
    units: int
    """As planned. It is 0 for a rank whose records another one measures."""

    def set_the_range(self, scales: list[TargetScale]) -> None:
        with self._reading():
            targets = target_range.targets_in(self._stacks())
        ends = target_range.measured(targets, self._privately(target_range.events_for(self.ledger.budget)))
        for scale in scales:
            scale.set_to(*self.group.broadcast(ends))

    def class_weights(self) -> balance.ClassWeights:
        if not all(self.group.all_gather(bool(self.account.class_shares))):
            sizes, events = self._class_sizes(), {balance.ENTRY: balance.event_for(self.ledger.budget)}
            shares, noise = self._privately(events)(balance.ENTRY, sizes)
            self.account.class_shares = [shares.tolist(), noise]
        shares, noise = self.account.class_shares
        return balance.ClassWeights(torch.tensor(shares, dtype=torch.float64), noise)

    def _class_sizes(self) -> torch.Tensor:
        """The number of classes is that of the module's outputs, since the labels are private."""
        with self._reading():
            batch = self.loader.form()
            network = Logits(self.trainer.lightning_module, batch, hooks=self.trainer)
            with torch.no_grad(), seeded(0):
                classes = network(network.placed(image_and_label(batch)[0][:1])).shape[1]
            return balance.exact_sizes(self._stacks(), classes)

    def set_statistics(self, head: LinearHead, inputs_of: Callable[[list[Stack]], list[head_statistics.Units]]) -> None:
        with self._reading():
            found = [
                units for stacks in (self.loader.every_unit() if self.units else ()) for units in inputs_of(stacks)
            ]
            if self.units and not found:
                raise UsageError("training_step never calls the module's LinearHead. Call it, or remove it.")
            if head.multilabel and found and all(stack.classes is None for stack in found):
                raise UsageError("A multi-label LinearHead needs batches of images and a 0 or 1 for each class.")
        if found and head.task.gives_classes and all(stack.classes is None for stack in found):
            notify("DPSGD finds no class numbers in the batch, so the LinearHead does not balance its classes.")
        head_statistics.set_statistics(head, found, self._privately(head_statistics.events_for(self.ledger.budget)))
        for statistic in (head.centre, head.whitening, head.log_shares):
            self.group.broadcast_in_place(statistic.data)

    def calibrate(self, own: Calibration, shares: tuple[float, ...], rate: float) -> None:
        if (tracking := tracking_of(self.trainer)) is not None:
            tracking.use_average()
        with self._reading():
            units = (stack.unit(index) for stack in self._stacks(rate) for index in range(stack.units))
            answers = own.answers_of(units, self.noise.for_purpose(4))
        point = own.point(answers, self._privately(calibration.events_for(self.ledger.budget, shares)), shares, rate)
        if tracking is not None:  # Each agent's own weights get it, so that their average and a checkpoint do.
            tracking.use_own_weights()
        scale, offsets = self.group.broadcast([point.scale, point.offsets.tolist()])
        own.set_to(calibration.OperatingPoint(scale, torch.tensor(offsets)), self.account)

    def _stacks(self, rate: float = 1.0) -> Iterator[Stack]:
        return (stack for stacks in (self.loader.every_unit(rate) if self.units else ()) for stack in stacks)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self.group.failing_together(private=True), failure_explained(self.account):
            yield

    def _privately(self, events: Mapping[str, GaussianEvent]) -> head_statistics.Measure:
        self.account.pay_for_the_count()
        device = self.trainer.strategy.root_device
        return head_statistics.privately(events, self.ledger, self.noise, self.units, self.group, device)


@contextmanager
def failure_explained(account: Account) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if account.steps_taken or isinstance(error, UsageError):
            raise
        raise UsageError(
            f"DPSGD runs training_step on a batch of one record, or of one patient, and that failed with {error!r}."
        ) from error
