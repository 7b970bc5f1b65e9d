"""What a comparison takes from a user's own module, data module and Trainer arguments, and what it must change."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import lightning as L
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from lightning_wgt.audit.leakage_callback import Leakage
from lightning_wgt.comparison.recipes import Recipe
from lightning_wgt.comparison.settings import Settings
from lightning_wgt.dpsgd.callback import DPSGD
from lightning_wgt.errors import UsageError, require_count
from lightning_wgt.randomness import seeded
from lightning_wgt.user_objects import copy_of
from lightning_wgt.weights import forget_earlier_batches, was_trained

_SET_BY_THE_ARMS = (
    "strategy", "num_nodes", "default_root_dir", "fast_dev_run", "overfit_batches", "use_distributed_sampler",
    "barebones", "max_time",
)  # fmt: skip
_SET_BY_THE_MODULE = ("optimizer", "label_smoothing", "tune")
_OF_A_MODULE = {"optimizer": "own", "lr": None, "label_smoothing": 0.0, "max_grad_norm": 1.0, "averaged_share": 0.0}


class OwnModule:
    """Makes the user's module anew for each run."""

    def __init__(self, make: Callable[[], Any]) -> None:
        if isinstance(make, L.LightningModule) or not callable(make):
            raise UsageError(
                "model must be a name, or a function that makes a new LightningModule, such as `lambda: Net()`. Each "
                f"arm needs one of its own, and this is a {type(make).__name__}."
            )
        self._make = make
        with seeded(0):
            module = self()
        self.name, self.validates = type(module).__name__, is_overridden("validation_step", module)
        shapes = [list(value.shape) for value in module.parameters() if not nn.parameter.is_lazy(value)]
        self.description = [self.name, {str(name): value for name, value in module.hparams.items()}, shapes]
        """Enough to notice that a resumed comparison has another module."""

    def __str__(self) -> str:
        return self.name

    def __call__(self) -> L.LightningModule:
        try:
            module = self._make()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"Making the module failed with {error!r}.") from error
        if not isinstance(module, L.LightningModule):
            raise UsageError(f"model must make a lightning.LightningModule, and it made a {type(module).__name__}.")
        if was_trained(module) or not forget_earlier_batches(module):
            raise UsageError(
                "This module was trained before, or run without eval(), which no arm's ε would cover. If that was on "
                "public data, save those weights, and load them into the new module."
            )
        # The function may hand out one backbone again and again, and a private arm must not go on from another's.
        return copy_of(module)


def with_own_trainer(settings: Settings) -> Settings:
    """Refuse the arguments that cannot be followed, and turn those that the comparison has itself into its own."""
    given = {name: value for name, value in settings.trainer.items() if value is not None}
    defaults = {name: own.default for name, own in inspect.signature(L.Trainer.__init__).parameters.items()}
    for name, value in given.items():
        if name not in defaults:
            raise UsageError(f"A Trainer has no argument called {name!r}. Correct it in trainer.")
        if name in _SET_BY_THE_ARMS and value != defaults[name]:
            raise UsageError(f"Each arm sets its Trainer's {name} itself. Take it out of trainer.")
    given = {name: value for name, value in given.items() if name not in _SET_BY_THE_ARMS and value != defaults[name]}
    for name in given.keys() & {"max_epochs", "max_steps", "accumulate_grad_batches", "devices"}:
        require_count(f"The trainer's {name}", 1 if (name, given[name]) == ("max_epochs", -1) else given[name])
    if not isinstance(callbacks := given.get("callbacks", []), list | tuple):
        callbacks = given["callbacks"] = [callbacks]
    if ours := [type(own).__name__ for own in callbacks if isinstance(own, DPSGD | Leakage)]:
        raise UsageError(f"The arms add {ours[0]} themselves, where it belongs. Take it out of the callbacks.")
    accelerator = given.pop("accelerator", settings.accelerator).replace("gpu", "cuda")
    if accelerator not in ("auto", "cpu", "cuda"):
        raise UsageError(f"A comparison runs on cpu or cuda, not on {accelerator}. Change the trainer's accelerator.")
    return replace(settings, devices=given.pop("devices", settings.devices), accelerator=accelerator, trainer=given)


def asked_of(arm: str, settings: Settings) -> dict[str, Any]:
    """The user's changes to this arm's recipe."""
    return {**(settings.recipes.get("dpsgd", {}) if arm == "opacus" else {}), **settings.recipes.get(arm, {})}


def own_recipe(recipe: Recipe, arm: str, settings: Settings, batch_size: int | None, *, balances: bool) -> Recipe:
    """What the user's own code says comes before an arm's defaults, and what they ask of this arm before that."""
    asked, trainer = asked_of(arm, settings), settings.trainer
    own: dict[str, Any] = {"accumulated": trainer.get("accumulate_grad_batches", 1), "balance": balances}
    if trainer.get("max_epochs", -1) > 0:
        own["epochs"] = trainer["max_epochs"]
    if settings.has_own_module:
        if refused := [name for name in _SET_BY_THE_MODULE if name in asked]:
            raise UsageError(f"A recipe cannot set the {refused[0]} of your own module. Set it in the module.")
        own |= _OF_A_MODULE | ({"batch_size": batch_size * own["accumulated"]} if batch_size else {})
    return replace(recipe, **{name: value for name, value in own.items() if name not in asked})
