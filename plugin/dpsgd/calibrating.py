"""Calibrating a classifier when its private fit ends: whether to, what it costs, and the passes over the data."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lightning_wgt.dpsgd import calibration
from lightning_wgt.dpsgd.account import Account, Options
from lightning_wgt.dpsgd.calibration import Answers, OperatingPoint
from lightning_wgt.dpsgd.head_statistics import Measure, heads_in
from lightning_wgt.dpsgd.last_layer import LastLayer
from lightning_wgt.errors import UsageError, notify
from lightning_wgt.logits import task_of_a_classifier, task_of_a_module
from lightning_wgt.peers.group import Group
from lightning_wgt.privacy.accounting import gaussian_mu
from lightning_wgt.privacy.events import Budget
from lightning_wgt.privacy.noise import NoiseSource
from lightning_wgt.privacy.statements import BALANCED, SENSITIVE


class Calibration:
    def __init__(self, layer: LastLayer, options: Options) -> None:
        self._layer, self._options = layer, options
        self._sensitivities = layer.sensitivities(options.sensitivity)

    @classmethod
    def wanted(
        cls, trainer: Any, options: Options, form: Callable[[], Any], **of_the_layer: Any
    ) -> "Calibration | None":
        """`form` gives a batch with no data in it. The answer follows from the module's code alone."""
        module, is_asked = trainer.lightning_module, options.sensitivity is not None
        if not (is_asked or options.calibrate or (options.calibrate is None and heads_in(module))):
            return None
        try:
            batch = form()
            task = (
                options.task
                or task_of_a_module(module, batch)
                or task_of_a_classifier(module, batch, trainer.datamodule)
            )
            if not task.gives_classes:
                raise UsageError(f"it is for {task.name}")
            layer = LastLayer(trainer, batch, task, **of_the_layer)
        except Exception as error:  # The user's code is run in ways that it was not written for.
            cause = str(error).rstrip(".") if isinstance(error, UsageError) else repr(error)
            if is_asked or (options.calibrate and options.task is None):
                raise UsageError(f"DPSGD cannot set this module's operating point: {cause}.") from error
            if options.calibrate:
                notify(f"DPSGD does not calibrate this module: {cause}.")
            return None
        return cls(layer, options)

    @property
    def terms(self) -> list[Any]:
        """What all who train together must agree on."""
        return [self._layer.classes, sorted(map(list, self._sensitivities.items()))]

    def shares(self, budget: Budget, units: float) -> tuple[float, ...]:
        classes = self._layer.classes
        found = calibration.shares_for(budget, units, classes, sets_sensitivity=bool(self._sensitivities))
        if self._sensitivities:
            error = 4 * classes / (gaussian_mu(budget) * min(units, calibration.MOST_UNITS) * math.sqrt(found[-1]))
            if error > 0.1:
                notify("With so few patients DPSGD can set a sensitivity only roughly. Check it with `evaluate`.")
        return found

    def answers_of(self, units: Iterable[Any], noise: NoiseSource) -> Answers:
        """Each of `units` is the batch of one."""
        return self._layer.answers(units, noise)

    def require_planned(self, shares: tuple[float, ...]) -> None:
        if self._sensitivities and not any(shares[-1:]):
            raise UsageError(
                "This run was planned without a sensitivity, and has no budget for one. Resume it as it was."
            )

    def point(self, answers: Answers, measure: Measure, shares: tuple[float, ...], rate: float = 1.0) -> OperatingPoint:
        def of_the_sample(name: str, exact: Any) -> tuple[Any, float]:
            mean, noise = measure(name, exact)
            return mean / rate, noise / rate

        is_balanced = self._layer.is_balanced or self._options.balance
        return calibration.operating_point(answers, of_the_sample, shares, self._sensitivities, is_balanced=is_balanced)

    def set_to(self, point: OperatingPoint, account: Account) -> None:
        self._layer.set_to(point)
        account.caveats.add(SENSITIVE if self._sensitivities else BALANCED)


def planned_together(own: Calibration | None, group: Group, budget: Budget, units: int, variance: float) -> Any:
    """Collective. The shares of the budget, and the rate at which units are measured. Both follow from public sizes.

    A rank whose records another one covers has 0 `units`. `variance` is that of all sites' noise over that of one.
    """
    group.require_same("settings", {"calibration": own and own.terms})
    sizes, epsilons = zip(*group.all_gather((units, budget.epsilon)), strict=True)
    rate = min(calibration.MOST_UNITS * math.sqrt(variance) / sum(sizes), 1.0)
    weakest = Budget(min(epsilons), min(group.all_gather(budget.delta)))
    return own.shares(weakest, sum(sizes) / math.sqrt(variance)) if own else (), rate
