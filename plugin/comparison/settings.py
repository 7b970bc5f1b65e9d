"""All that a user chooses about a comparison. The parser imports this file, so it must not import torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lightning_wgt.comparison.recipes import DEFAULT_ARMS, RECIPES, recipes_for
from lightning_wgt.data.options import EMBEDDED_DIGITS, FromFlags, ReadOptions, flag, shares_by_class
from lightning_wgt.errors import UsageError, require_count, require_positive
from lightning_wgt.privacy.events import Budget

if TYPE_CHECKING:
    from lightning_wgt.synthesis.method import Method

_MAY_CHANGE_ON_RESUME = {"arms", "epsilon", "repeats", "resume", "out", "accelerator", "by", "study"}
# The digests of the images show whether these have changed anything.
_MAY_CHANGE_ON_RESUME |= {"classes", "channels", "old_reading", "purpose", "framing", "joins_channels", "groups"}
_MAY_CHANGE_ON_RESUME |= {"fid_features", "fid_weights", "fid_images", "image_root", "pixel_cache", "cohort", "dry_run"}


@dataclass(frozen=True)
class EvolutionOptions(FromFlags):
    """The settings of Private Evolution that can be typed as flags, and so stored as JSON."""

    votes: Annotated[str, flag("the kind of vote; counts is as published", choices=("guided", "counts"))] = "guided"
    generator: Annotated[str, flag("what draws the candidates: warp, glyphs, pool:SOURCE or diffusion:MODEL")] = "warp"
    embedder: Annotated[str | None, flag("for count votes: dct (default), pixels, or a public model's name")] = None
    rounds: Annotated[int | None, flag("the rounds of votes (default: chosen from noisy counts)", type=int)] = None
    images: Annotated[int | None, flag("the size of the release", type=int)] = None
    pool: Annotated[int | None, flag("with diffusion:MODEL, draw this many public images once", type=int)] = None
    effort: Annotated[
        float | None, flag("with --pretrained, scales the public work (default: 1, and 8 on a GPU)", type=float)
    ] = None

    def __post_init__(self) -> None:
        kind, _, argument = self.generator.partition(":")
        if kind.lower() not in (("pool", "diffusion") if argument else ("warp", "glyphs")):
            raise UsageError(
                f"--generator must be warp, glyphs, pool:SOURCE or diffusion:MODEL, not {self.generator!r}."
            )
        if self.pool is not None and kind.lower() != "diffusion":
            raise UsageError(
                "--pool is the number of images that a diffusion model draws. Add --generator diffusion:MODEL."
            )

    def method(self, pretrained: Any = False) -> "Method":
        from lightning_wgt.synthesis import generators
        from lightning_wgt.synthesis.method import Method

        kind, _, argument = self.generator.partition(":")
        make = getattr(generators, kind.capitalize())
        options = vars(self) | {"pretrained": pretrained}
        pool = {"pool": size} if (size := options.pop("pool")) is not None else {}
        return Method.of(options | {"generator": make(argument, **pool) if argument else make()})


@dataclass(frozen=True)
class Settings(FromFlags):
    """A new field's default must mean the behaviour from before it existed, so that stored comparisons resume."""

    out: Annotated[Path, flag("the folder to write", type=Path)]
    epsilon: Annotated[list[float], flag("the budget of each private arm; several for a curve", type=float, nargs="+")]
    delta: Annotated[float, flag("the δ at which ε is stated", type=float)] = 1e-5
    data: Annotated[Any, flag("the private images")] = EMBEDDED_DIGITS
    devices: Annotated[int, flag("the processes of a distributed arm, each standing for a site", type=int)] = 2
    accelerator: Annotated[str, flag("auto prefers a GPU, which sites may share", choices=("auto", "cpu", "cuda"))] = (
        "auto"
    )
    arms: Annotated[list[str], flag(f"any of {','.join(RECIPES)} (default: the first five)", nargs="+")] = field(
        default_factory=DEFAULT_ARMS.copy
    )
    repeats: Annotated[int, flag("runs of each arm; each spends a budget of its own", type=int)] = 1
    resume: Annotated[bool, flag("go on in --out, keeping its releases and finished arms", action="store_true")] = False
    model: Annotated[Any, flag("cnn, lenet, a torchvision or timm name, or a class path such as mine.Net")] = "cnn"
    pretrained: Annotated[
        bool | str,
        flag(
            "start every arm from the public weights of --model, or of DINOv2-S: those on timm's hub, or in FILE",
            nargs="?", const=True, metavar="FILE",
        ),
    ] = False  # fmt: skip
    recipes: Annotated[dict[str, Any], flag('training settings, such as \'{"dpsgd": {"epochs": 30}}\'', type=dict)] = (
        field(default_factory=dict)
    )
    target_range: Annotated[
        list[float] | None,
        flag(
            "for regression, the lowest and highest value to expect (default: measured with noise)", type=float, nargs=2
        ),
    ] = None
    sensitivity: Annotated[
        list[str] | None,
        flag("under DP-SGD, recognise this share of a class, such as pneumonia=90%%", nargs="+", metavar="SHARE"),
    ] = None
    by: Annotated[
        list[str] | None,
        flag("the manifest's columns whose subgroups are scored (default: those with few values)", nargs="+"),
    ] = None
    fid_features: Annotated[str, flag("the network that measures FID: auto, inception, a timm name, or none")] = "auto"
    fid_weights: Annotated[str | None, flag("a local file with the weights of --fid-features")] = None
    fid_images: Annotated[int, flag("the most images on each side of FID", type=int)] = 2000
    attack_seconds: Annotated[
        float, flag("the work for each of an arm's three attacks, as seconds on one idle core", type=float)
    ] = 12.0
    outsiders: Annotated[
        float | None,
        flag(
            "the share of training images kept out for the attacks if the data has a test split (default: 0.1)",
            type=float,
        ),
    ] = None
    cohort: Annotated[Path | None, flag("the folder of the account that is charged; see `budget`", type=Path)] = None
    study: Annotated[str | None, flag("the study's name, for the summary to sign (default: that of --out)")] = None
    dry_run: Annotated[bool, flag("say what would be spent, and spend nothing", action="store_true")] = False
    trainer: dict[str, Any] = field(default_factory=dict)
    """The user's own arguments for every arm's Trainer."""
    groups: Any = None
    reading: ReadOptions = field(default_factory=ReadOptions)
    evolution: EvolutionOptions = field(default_factory=EvolutionOptions)

    def __post_init__(self) -> None:
        self.budgets()
        require_count("--devices", self.devices)
        require_count("--repeats", self.repeats)
        require_count("--fid-images", self.fid_images, minimum=2)
        require_positive("--attack-seconds", self.attack_seconds)
        if not 0 <= (self.outsiders or 0) <= 0.5:
            raise UsageError(f"--outsiders must be a share from 0 to 0.5, not {self.outsiders:g}.")
        recipes_for(self.arms, self.recipes)
        shares_by_class(self.sensitivity)

    @property
    def has_own_module(self) -> bool:
        return not isinstance(self.model, str)

    @property
    def starts_from_a_backbone(self) -> bool:
        """With the user's own module, `pretrained` says only how the release is made."""
        return bool(self.pretrained) and not self.has_own_module

    def budgets(self) -> list[Budget]:
        return [Budget(epsilon, self.delta) for epsilon in dict.fromkeys(self.epsilon)]

    def networks(self) -> bool | list[str]:
        """What Private Evolution gets as `pretrained`: its defaults, or else the weights that the arms start from."""
        if not self.pretrained or self.evolution.embedder not in (None, "dct"):
            return False
        name = "cnn" if self.has_own_module else self.model
        if self.pretrained is True:
            return name == "cnn" or [name]
        from lightning_wgt.models.pretrained import backbone_for

        return [f"{backbone_for(name)}={self.pretrained}"]

    def fixed_on_resume(self) -> dict[str, Any]:
        """The settings that a resume must not change, in the flat form in which the output folder stores them."""
        flat = dict(vars(self))
        flat |= asdict(flat.pop("reading")) | asdict(flat.pop("evolution"))
        fixed = {name: value for name, value in flat.items() if name not in _MAY_CHANGE_ON_RESUME}
        return json.loads(json.dumps(fixed, default=_described))


def _described(value: Any) -> Any:
    """Objects such as callbacks go by their class, since their `repr` differs from one process to the next."""
    return str(value) if isinstance(value, Path) else getattr(value, "description", type(value).__name__)


DEFAULTS = Settings(out=Path(), epsilon=[1.0])
