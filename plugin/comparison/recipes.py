"""The training settings of each arm. The parser imports this file, so it must not import torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from lightning_wgt.errors import UsageError, require_count, require_positive

_PHYSICAL_BATCH = 512
_HEAD_STEPS, _LARGEST_HEAD_RATE = 100, 10.0


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    """The images in one step, over all ranks. Each rank takes its share in `pieces` batches of `piece_size`."""
    piece_size: int
    pieces: int
    epochs: int
    averaged_steps: float


@dataclass(frozen=True)
class Recipe:
    epochs: int | None = None
    """None takes `default_epochs`, or on a small data set enough for `fewest_steps`."""
    default_epochs: int = 4
    fewest_steps: int = 800
    batch_size: int | None = 128
    """Over all ranks. None grows it with the number of images or patients, as DP-SGD needs."""
    optimizer: str = "adam"
    lr: float | None = 3e-3
    """None takes the rate that suits a pretrained model."""
    label_smoothing: float = 0.0
    max_grad_norm: float = 0.1
    averaged_share: float = 0.0
    """The weights are a moving average over about this share of the steps."""
    tune: str = "head"
    """What is trained of a pretrained model."""
    balance: bool = False
    """As in `DPSGD`."""
    calibrate: bool = True
    """As in `DPSGD`, for a classifier."""
    accumulated: int = 1
    """The batches of a rank that make up its share of a step."""

    def schedule(self, size: int, ranks: int, *, private: bool) -> Schedule:
        """`size` counts images or patients. It affects the trained model, so under DP-SGD it is a noisy count."""
        per_rank = max(1, (self.batch_size or round(4 * math.sqrt(size))) // ranks)
        pieces = max(math.ceil(per_rank / _PHYSICAL_BATCH) if private else 1, self.accumulated)
        piece_size = math.ceil(per_rank / pieces)
        batch_size = piece_size * pieces * ranks
        epochs = self.epochs or min(max(self.default_epochs, math.ceil(self.fewest_steps * batch_size / size)), 100)
        return Schedule(batch_size, piece_size, pieces, epochs, self.averaged_share * epochs * size / batch_size)


_ON_A_RELEASE = Recipe(label_smoothing=0.1)
_UNDER_DPSGD = Recipe(default_epochs=12, fewest_steps=300, batch_size=None, lr=6e-3, averaged_share=0.05)
RECIPES = {
    "nonprivate": Recipe(),
    "wgt": Recipe(),
    "pe_wgt": _ON_A_RELEASE,
    "dpsgd": _UNDER_DPSGD,
    "dpsgd_wgt": _UNDER_DPSGD,
    "opacus": _UNDER_DPSGD,
    "dpsgd_pooled": _UNDER_DPSGD,
    "pe_pooled": _ON_A_RELEASE,
}
DEFAULT_ARMS = ["nonprivate", "wgt", "pe_wgt", "dpsgd", "dpsgd_wgt"]


def pretrained_recipe(arm: str, size: int, mu: float | None, variance: float) -> Recipe:
    """For the head on a frozen backbone.

    Under DP-SGD, `size` is a noisy count of the images or patients, and `mu` the budget as one Gaussian mechanism's.
    `variance` is that of all sites' noise together, over that of one.
    """
    smoothing = RECIPES[arm].label_smoothing
    if mu is None:
        return Recipe(None, 4, _HEAD_STEPS, 256, "momentum", _LARGEST_HEAD_RATE / 2, smoothing)
    # With a quarter of the data in a step, sampling costs hardly any accuracy against using all of it.
    batch_size = min(size, max(256, min(math.ceil(size / 4), 2048)))
    # The rate lets the noise of all steps together move a logit by about 1.
    lr = min(0.05 * mu * size / _HEAD_STEPS / math.sqrt(variance), _LARGEST_HEAD_RATE)
    return Recipe(None, 1, _HEAD_STEPS, batch_size, "momentum", lr, max_grad_norm=1.0)


def recipe_for_masks(arm: str, size: int, mu: float | None, variance: float, *, is_pretrained: bool) -> Recipe:
    """The arguments are those of `pretrained_recipe`. A mask holds so much that a few steps are enough."""
    if mu is None:
        return Recipe(None, 4, 600, 8, lr=0.01)
    root = math.sqrt(mu * size / math.sqrt(variance))
    shared = Recipe(default_epochs=1, batch_size=min(max(size // 6, 16), 256), averaged_share=0.15)
    if is_pretrained:
        return replace(shared, fewest_steps=120, lr=min(0.0017 * root, 0.03))
    # Adam would take as long a step in a weight that gets only noise as in any other.
    return replace(shared, fewest_steps=300, optimizer="momentum", lr=min(0.1 * root, 3.0))


def recipe_for_numbers(arm: str, size: int, mu: float | None, variance: float) -> Recipe:
    """For the head on a frozen backbone. The absolute error's gradient does not fade, so the rate is lower."""
    recipe = pretrained_recipe(arm, size, mu, variance)
    return replace(recipe, lr=min((recipe.lr or 0) * 0.5, 0.3), averaged_share=0.1)


def has_a_short_end(records: int, batch_size: int) -> bool:
    """A last batch of a few records takes a whole step on them, which at a head's high rate can undo an epoch."""
    return records > batch_size and 0 < records % batch_size < batch_size / 8


def recipes_for(
    arms: list[str], changes: dict[str, Any], default: Callable[[str], Recipe] = RECIPES.__getitem__
) -> dict[str, Recipe]:
    for name in [*arms, *changes]:
        if name not in RECIPES:
            raise UsageError(f"There is no arm called {name!r}. Choose from {', '.join(RECIPES)}.")
    if not arms:
        raise UsageError(f"--arms is empty. Choose from {', '.join(RECIPES)}.")
    recipes = {name: default(name) for name in arms}
    if "opacus" in recipes:  # It is the baseline of dpsgd, so it follows what is changed there.
        recipes["opacus"] = _changed(recipes["opacus"], changes.get("dpsgd", {}))
    return {name: _changed(recipe, changes.get(name, {})) for name, recipe in recipes.items()}


def _switch(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


def _changed(recipe: Recipe, changes: Any) -> Recipe:
    names = [field.name for field in fields(Recipe)]
    try:
        # The values of a config file arrive as text.
        by_type: dict[Any, Any] = {
            float: float,
            float | None: float,
            str: str,
            bool: _switch,
        }
        kinds: dict[str, Any] = {field.name: by_type.get(field.type, int) for field in fields(Recipe)}
        recipe = replace(recipe, **{n: kinds[n](v) if isinstance(v, str) else v for n, v in changes.items()})
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"A recipe sets some of {', '.join(names)}, which {changes!r} does not.") from error
    for name in ("epochs", "default_epochs", "fewest_steps", "batch_size", "accumulated"):
        require_count(name, 1 if getattr(recipe, name) is None else getattr(recipe, name))
    for name in ("balance", "calibrate"):
        if not isinstance(getattr(recipe, name), bool):
            raise UsageError(f"{name} must be true or false, not {getattr(recipe, name)!r}.")
    if recipe.tune not in ("head", "adapters", "all"):
        raise UsageError(f"tune must be head, adapters or all, not {recipe.tune!r}.")
    if "tune" in changes and recipe.tune != "head":  # The default rate is that of a head alone.
        optimizer, lr = changes.get("optimizer", "adam"), recipe.lr if "lr" in changes else None
        recipe = replace(recipe, optimizer=optimizer, lr=lr)
    require_positive("max_grad_norm", recipe.max_grad_norm)
    if not 0 <= recipe.averaged_share <= 1:
        raise UsageError(f"averaged_share must lie between 0 and 1, not {recipe.averaged_share:g}.")
    return recipe
