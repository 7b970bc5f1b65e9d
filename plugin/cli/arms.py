"""The arms of a comparison: how each trains, and what it guarantees."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from lightning_wgt.errors import UsageError, require_count
from lightning_wgt.privacy.events import require_positive

_PHYSICAL_BATCH = 128


@dataclass(frozen=True)
class Recipe:
    epochs: int | None = None
    """None takes `default_epochs`, or on a small data set enough for `fewest_steps`."""
    default_epochs: int = 4
    fewest_steps: int = 800
    batch_size: int | None = 128
    """Over all ranks. None grows it with the number of images, as DP-SGD needs."""
    optimizer: str = "adam"
    lr: float = 3e-3
    label_smoothing: float = 0.0
    max_grad_norm: float = 0.1
    averaged_share: float = 0.0
    """The weights are a moving average over about this share of the steps."""

    def epochs_for(self, images: int, batch_size: int) -> int:
        return self.epochs or min(max(self.default_epochs, math.ceil(self.fewest_steps * batch_size / images)), 100)

    def batching(self, images: int, ranks: int, *, private: bool) -> tuple[int, int]:
        """The batch on each rank, and how many of them make a step."""
        logical = max(1, (self.batch_size or round(4 * math.sqrt(images))) // ranks)
        pieces = math.ceil(logical / _PHYSICAL_BATCH) if private else 1
        return math.ceil(logical / pieces), pieces


@dataclass(frozen=True)
class Arm:
    title: str
    strategy: str
    synthetic: bool
    dpsgd: bool
    guarantee: str
    may_publish: str
    recipe: Recipe

    @property
    def is_private(self) -> bool:
        return self.synthetic or self.dpsgd

    @property
    def has_sites(self) -> bool:
        """Whether each rank has real images of its own."""
        return self.strategy == "wgt" and not self.synthetic


_DPSGD_RECIPE = Recipe(default_epochs=12, fewest_steps=300, batch_size=None, lr=6e-3, averaged_share=0.05)
ARMS = {
    "nonprivate": Arm(
        "DDP on real images", "ddp", False, False,
        "None. The gradients and the model can reveal training images.",
        "Nothing.",
        Recipe(),
    ),
    "wgt": Arm(
        "WGT on real images", "wgt", False, False,
        "None. Whoever reads a site's links can work out its gradients, and the model can reveal training images.",
        "Nothing.",
        Recipe(),
    ),
    "pe_wgt": Arm(
        "WGT on synthetic images", "wgt", True, False,
        "The synthetic images are differentially private, and so are the messages and the model, which see nothing "
        "else.",
        "The release folder, and the model's weights.",
        Recipe(label_smoothing=0.1),
    ),
    "dpsgd": Arm(
        "DP-SGD in one place", "auto", False, True,
        "Every update and the model are differentially private. The number of images is treated as public.",
        "The model's weights.",
        _DPSGD_RECIPE,
    ),
    "dpsgd_wgt": Arm(
        "DP-SGD at each site, under WGT", "wgt", False, True,
        "Each site's messages are differentially private, and so is the model. Each site's size is treated as public.",
        "The model's weights.",
        _DPSGD_RECIPE,
    ),
}  # fmt: skip


def recipes_for(arms: list[str], changes: dict[str, Any]) -> dict[str, Recipe]:
    for name in [*arms, *changes]:
        if name not in ARMS:
            raise UsageError(f"There is no arm called {name!r}. Choose from {', '.join(ARMS)}.")
    if not arms:
        raise UsageError(f"--arms is empty. Choose from {', '.join(ARMS)}.")
    return {name: _changed(ARMS[name].recipe, changes.get(name, {})) for name in arms}


def _changed(recipe: Recipe, changes: Any) -> Recipe:
    names = [field.name for field in fields(Recipe)]
    try:
        # A config gives text.
        kinds: dict[str, Any] = {
            field.name: float if field.type is float else str if field.type is str else int for field in fields(Recipe)
        }
        recipe = replace(recipe, **{n: kinds[n](v) if isinstance(v, str) else v for n, v in changes.items()})
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"A recipe sets some of {', '.join(names)}, which {changes!r} does not.") from error
    for name in ("epochs", "default_epochs", "fewest_steps", "batch_size"):
        require_count(name, 1 if getattr(recipe, name) is None else getattr(recipe, name))
    require_positive("max_grad_norm", recipe.max_grad_norm)
    if not 0 <= recipe.averaged_share <= 1:
        raise UsageError(f"averaged_share must lie between 0 and 1, not {recipe.averaged_share:g}.")
    return recipe
