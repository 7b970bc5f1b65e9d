"""The arms of a comparison. Each is a function from a model, images and a budget to what a Trainer needs.

To add one, write its function here and give it a recipe in `recipes.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import lightning as L

from lightning_wgt.comparison import opacus_arm
from lightning_wgt.comparison.arm_data import ArmData, Images
from lightning_wgt.comparison.callbacks import ExactStatistics
from lightning_wgt.dpsgd.account import Options
from lightning_wgt.dpsgd.callback import dpsgd_with
from lightning_wgt.dpsgd.plan import Epoch, planned_epoch
from lightning_wgt.synthesis.release.release import networks_of
from lightning_wgt.wgt.strategy.strategy import WGTStrategy


class Training(NamedTuple):
    strategy: Any
    callbacks: list[Any]
    data: ArmData
    in_pieces: bool = True
    """Whether the Trainer cuts a large batch into pieces."""


SetUp = Callable[[L.LightningModule, Images, Any], Training]
"""Its last argument is the `Options` of DP-SGD, or None for an arm without it."""


@dataclass(frozen=True)
class Arm:
    """An arm's function, and what must be known before it is called: to plan the runs, and to describe them."""

    set_up: SetUp
    title: str
    guarantee: str
    """`{unit}` stands for "image" or "patient"."""
    synthetic: bool = False
    dpsgd: bool = False
    has_sites: bool = False
    """Whether each rank trains on real images of its own."""
    pooled: bool = False
    """Whether the ranks share one dose of noise, as the sites of a roster."""
    one_process: bool = False
    epoch: Callable[..., Epoch] = planned_epoch
    check: Callable[..., None] | None = None
    """Refuses a model, images and a plan that only this arm cannot take."""

    @property
    def name(self) -> str:
        return self.set_up.__name__

    @property
    def is_private(self) -> bool:
        return self.synthetic or self.dpsgd

    @property
    def noise_at_each_site(self) -> bool:
        return self.pooled or (self.dpsgd and self.has_sites)

    @property
    def in_plain_words(self) -> str:
        images = "synthetic images" if self.synthetic else f"real images {'with' if self.dpsgd else 'without'} noise"
        return f"trained on {images}" + ", at several sites" * self.has_sites + ", with pooled noise" * self.pooled


ARMS: dict[str, Arm] = {}


def _arm(title: str, guarantee: str, **traits: Any) -> Callable[[SetUp], SetUp]:
    def register(set_up: SetUp) -> SetUp:
        ARMS[set_up.__name__] = Arm(set_up, title, guarantee, **traits)
        return set_up

    return register


@_arm("DDP on real images", "None. The gradients and the model can reveal training images.")
def nonprivate(model: L.LightningModule, images: Images, budget: None) -> Training:
    # A user's module may have parameters that its step never uses, for which plain DDP would wait.
    strategy = "ddp_find_unused_parameters_true" if images.is_for_own_module else "ddp"
    return Training(strategy, [ExactStatistics()], ArmData(images))


@_arm(
    "WGT on real images",
    "None. Whoever reads a site's links can work out its gradients, and the model can reveal training images.",
    has_sites=True,
)
def wgt(model: L.LightningModule, images: Images, budget: None) -> Training:
    return Training("wgt", [ExactStatistics()], ArmData(images, images.partition))


@_arm(
    "WGT on synthetic images",
    "The synthetic images are differentially private for each {unit}, and so are the messages and the model, which see "
    "nothing else.",
    synthetic=True,
)
def pe_wgt(model: L.LightningModule, images: Images, budget: None) -> Training:
    assert images.release is not None
    # Images that networks have made are few, and vary unlike real ones. Whitening by them would shrink the real images'
    # logits until the bias alone decides.
    return Training("wgt", [ExactStatistics(whitens=not networks_of(images.release))], ArmData(images))


@_arm(
    "DP-SGD in one place",
    "Every update and the model are differentially private for each {unit}.",
    dpsgd=True,
    one_process=True,
)
def dpsgd(model: L.LightningModule, images: Images, budget: Options) -> Training:
    return Training("auto", [dpsgd_with(budget)], ArmData(images))


@_arm(
    "DP-SGD at each site, under WGT",
    "Each site's messages are differentially private for each {unit}, and so is the model.",
    dpsgd=True,
    has_sites=True,
)
def dpsgd_wgt(model: L.LightningModule, images: Images, budget: Options) -> Training:
    return Training("wgt", [dpsgd_with(budget)], ArmData(images, images.partition))


@_arm(
    "DP-SGD in one place, by Opacus",
    "Every update and the model are differentially private for each image. Unlike in dpsgd, noise and samples come "
    "from torch's generator, whose seed is secret but which is not cryptographic.",
    dpsgd=True,
    one_process=True,
    epoch=opacus_arm.planned_epoch,
    check=opacus_arm.check,
)
def opacus(model: L.LightningModule, images: Images, budget: Options) -> Training:
    return Training("auto", [opacus_arm.OpacusSGD(budget)], ArmData(images), in_pieces=False)  # Opacus cuts its own.


@_arm(
    "DP-SGD at several sites, with pooled noise",
    "The sum of the sites' updates and the model are differentially private for each {unit}, if no two sites collude.",
    dpsgd=True,
    has_sites=True,
    pooled=True,
)
def dpsgd_pooled(model: L.LightningModule, images: Images, budget: Options) -> Training:
    return Training(WGTStrategy(sites=images.sites), [dpsgd_with(replace(budget, pooled=True))], ArmData(images))


@_arm(
    "WGT on synthetic images from several sites, with pooled noise",
    "The synthetic images are differentially private for each {unit} if no two sites collude, and so are the messages "
    "and the model, which see nothing else.",
    synthetic=True,
    pooled=True,
)
def pe_pooled(model: L.LightningModule, images: Images, budget: None) -> Training:
    return pe_wgt(model, images, budget)
